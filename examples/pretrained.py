"""Downloads pretrained weights from Hugging Face."""

import sys
from typing import Any

import jaxquant as jq

try:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer
except ImportError as error:
    sys.exit(f'The examples need {error.name}. In the checkout, run: pip install ".[examples]"')


def download(repository: str, filename: str) -> str:
    try:
        return hf_hub_download(repository, filename)
    except Exception as error:  # The hub's client raises many unrelated types.
        sys.exit(
            f"Could not download {filename} of {repository} from huggingface.co "
            f"({type(error).__name__}). Check the connection and the free disk space, and that "
            "HF_HUB_OFFLINE is not set; then run this again."
        )


def load_weights(repository: str) -> dict[str, Any]:
    """A checkpoint's arrays as nested dicts."""
    params: dict[str, Any] = {}
    for name, array in jq.load(download(repository, "model.safetensors")).items():
        *parents, leaf = name.split(".")
        node = params
        for parent in parents:
            node = node.setdefault(parent, {})
        node[leaf] = array
    return params


def load_tokenizer(repository: str) -> Any:
    tokenizer = Tokenizer.from_file(download(repository, "tokenizer.json"))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
