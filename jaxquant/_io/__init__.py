"""Files: safetensors checkpoints and GGUF."""
