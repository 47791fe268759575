"""load_gguf: llama.cpp's files."""

import collections
import os
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxquant._array.qarray import QArray
from jaxquant._array.scheme import Scheme
from jaxquant._io.container import checked_path
from jaxquant._model.caller import warn

_BLOCK = 32
_KEPT = {"Q8_0": "int8", "Q4_0": "int4"}


def load_gguf(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a GGUF file's tensors by name. It needs the extra `gguf`.

    Q8_0 and Q4_0 tensors become QArrays with the very same codes and scales. Other quantized types
    are converted to float32, with one warning. Matrices are (out, in), as in PyTorch.
    """
    try:
        import gguf
    except ImportError as error:
        raise ImportError("jq.load_gguf needs the gguf package. Run: pip install gguf") from error

    class Reader(gguf.GGUFReader):
        def _get(self, offset: Any, dtype: Any, count: Any = 1, override_order: Any = None) -> Any:
            # Left alone, it reads on past the end for as many items as a damaged length says.
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError("it ends too soon")
            return super()._get(offset, dtype, count, override_order)

    file = checked_path(path)
    try:
        reader = Reader(file)
    except (ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise ValueError(
            f"Cannot load {path}: it is not a whole GGUF file ({error}). Check the path, or "
            "download it again. For safetensors, use jq.load."
        ) from None
    if reader.byte_order != "I":
        raise ValueError(
            f"Cannot load {path}: it is big-endian. Convert it with gguf-convert-endian."
        )
    arrays: dict[str, Any] = {}
    converted = collections.Counter[str]()
    for tensor in reader.tensors:
        kind, data = tensor.tensor_type.name, np.asarray(tensor.data)
        try:
            if kind in _KEPT:
                arrays[tensor.name] = _from_blocks(data, _KEPT[kind])
            elif kind == "BF16" or data.dtype != np.uint8:
                data = np.array(data.view(jnp.bfloat16) if kind == "BF16" else data)
                arrays[tensor.name] = jnp.asarray(data) if data.itemsize < 8 else data
            else:
                arrays[tensor.name] = jnp.asarray(gguf.dequantize(data, tensor.tensor_type))
                converted[kind] += 1
        except (NotImplementedError, ValueError) as error:
            raise ValueError(
                f"Cannot load the {kind} tensor {tensor.name!r} of {path}. Download the file "
                f"again, or its Q8_0 or Q4_0 version. The cause: {error}"
            ) from None
    if converted:
        kinds = ", ".join(f"{kind} ({count})" for kind, count in sorted(converted.items()))
        warn(
            f"Tensors of these types were loaded as float32: {kinds}. Only Q8_0 and Q4_0 stay "
            "quantized; jq.quantize_params can quantize the rest."
        )
    return arrays


def _from_blocks(data: np.ndarray, dtype: str) -> QArray:
    """A block is a float16 scale and 32 codes. Q4_0's are offset by 8, the first 16 lying low."""
    size = 2 + (_BLOCK if dtype == "int8" else _BLOCK // 2)
    blocks = data.reshape(*data.shape[:-1], data.shape[-1] // size, size)
    scale, codes = blocks[..., :2].copy().view(np.float16)[..., 0], blocks[..., 2:]
    if dtype == "int8":
        codes = codes.copy().view(np.int8)
    else:
        codes = np.concatenate([codes & 15, codes >> 4], -1).view(np.int8) - 8
    scheme = Scheme(dtype, reduce_axis=-1, group_size=_BLOCK, scale_dtype="float16")
    codes = codes.reshape(*scale.shape[:-1], scale.shape[-1] * _BLOCK)
    return QArray.from_codes(codes, scheme, scale=scale)
