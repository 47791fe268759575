"""Files: safetensors checkpoints, Orbax folders and GGUF."""
