"""The safetensors container: the header's length, a JSON header, and the tensors' bytes.

The safetensors package maps a file and then copies from it, which doubles the peak memory, and its
NumPy side knows no float8. Here a tensor is read straight into the buffer that JAX keeps.
"""

import contextlib
import json
import math
import os
import pathlib
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

MAX_HEADER_BYTES = 32 << 20
METADATA = "__metadata__"
_MAX_AXES, _ALIGNMENT = 32, 64
# The types that every reader knows, and so the only ones that are written.
COMMON_TYPES = {
    np.dtype(dtype): code
    for code, dtype in {
        **{"BOOL": "bool", "BF16": "bfloat16"},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}
_TYPES = {code: dtype for dtype, code in COMMON_TYPES.items()} | {
    "C64": np.dtype("complex64"),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def checked_path(path: Any) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"The first argument must be the file's path, not a {type(path).__name__}. Pass a "
            "string or a pathlib.Path."
        )
    return pathlib.Path(path).expanduser()


def write(
    path: pathlib.Path, tensors: Mapping[str, tuple[Tensor, Any]], metadata: Mapping[str, str]
) -> None:
    """Writes the bytes of each array as that Tensor. One array at a time leaves its device."""
    # With the widest first, each is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name][0].dtype.itemsize)
    entries: dict[str, Any] = {METADATA: metadata}
    end = 0
    for name in names:
        tensor = tensors[name][0]
        span = [end, end := end + tensor.nbytes]
        code = COMMON_TYPES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"This tree needs a header of {len(header):,} bytes, and the limit is "
            f"{MAX_HEADER_BYTES:,}. Make long lists into arrays, or save it in several files."
        )
    with _replacing(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name][1]).reshape(-1).view(np.uint8).data)


@contextlib.contextmanager
def _replacing(path: pathlib.Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only once all of it is on the disk."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {path.parent} does not exist. Create it first.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a file. Give a file's name, such as 'model.safetensors'.")
    partial = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        problem = f"{error.strerror}, so nothing was saved, and any earlier file is unchanged"
        raise OSError(error.errno, problem, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


class Reader:
    """An open file whose header has been checked against its length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, size = file, os.fstat(file.fileno()).st_size
        start = file.read(9)
        if start.startswith(b"GGUF"):
            raise ValueError("it is a GGUF file. Use jq.load_gguf.")
        if len(start) < 9:
            raise ValueError(_truncated(size, 10))
        if start[8:] != b"{":
            raise ValueError("it is not a safetensors file. Check the path.")
        length = int.from_bytes(start[:8], "little")
        if length > MAX_HEADER_BYTES:
            raise damaged(
                f"its header takes {length:,} bytes, past the limit of {MAX_HEADER_BYTES:,}"
            )
        if size < 8 + length:
            raise ValueError(_truncated(size, 8 + length))
        file.seek(8)
        header = parsed(file.read(length), "its header")
        metadata = header.pop(METADATA, None) or {}
        if not isinstance(metadata, dict) or not all(type(x) is str for x in metadata.values()):
            raise damaged("its metadata is not a table of strings")
        self.metadata: dict[str, str] = metadata
        self.tensors = {name: _tensor(name, entry) for name, entry in header.items()}
        self._start, end = 8 + length, 0
        for name, tensor in sorted(self.tensors.items(), key=lambda x: (x[1].offset, x[1].nbytes)):
            if tensor.offset != end:
                raise damaged(f"the tensor {name!r:.200} does not start where another ends")
            end += tensor.nbytes
        if size < self._start + end:
            raise ValueError(_truncated(size, self._start + end))
        if size > self._start + end:
            raise damaged(f"{size - self._start - end:,} bytes follow its last tensor")

    def read(self, name: str) -> np.ndarray:
        """A tensor, aligned so that JAX on a CPU can take it without a copy."""
        tensor = self.tensors[name]
        room = np.empty(tensor.nbytes + _ALIGNMENT, np.uint8)
        data = room[-room.ctypes.data % _ALIGNMENT :][: tensor.nbytes]
        self._file.seek(self._start + tensor.offset)
        if self._file.readinto(data.data) != tensor.nbytes:  # type: ignore[attr-defined]
            raise ValueError("it shrank while it was read. Wait for what is writing it.")
        return data.view(tensor.dtype).reshape(tensor.shape)


def damaged(problem: str) -> ValueError:
    return ValueError(
        f"{problem.rstrip('.')}. The file is damaged or was edited: copy it or save it again."
    )


def _truncated(size: int, needed: int) -> str:
    return (
        f"it is truncated: it has {size:,} bytes, and needs at least {needed:,}. Copy or download "
        "it again."
    )


def parsed(text: str | bytes, what: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(data := dict(pairs)) < len(pairs):
            raise ValueError("a key is repeated")
        return data

    try:
        data = json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise damaged(f"{what} is past the limit of nesting") from None
    except ValueError as error:
        raise damaged(f"{what} is not valid JSON ({error})") from None
    if not isinstance(data, dict):
        raise damaged(f"{what} is not a JSON object")
    return data


def is_shape(shape: Any) -> bool:
    if not isinstance(shape, list) or len(shape) > _MAX_AXES:
        return False
    whole = all(type(size) is int and size >= 0 for size in shape)
    return whole and math.prod(size or 1 for size in shape) < 1 << 56


def _tensor(name: str, entry: Any) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(end)]}:
            if code not in _TYPES:
                raise ValueError(
                    f"the tensor {name!r:.200} has the type {code!r:.40}, and only "
                    f"{', '.join(_TYPES)} can be read. Convert it."
                )
            if is_shape(shape):
                tensor = Tensor(_TYPES[code], tuple(shape), start)
                if tensor.nbytes == end - start:
                    return tensor
    raise damaged(f"the type, shape and offsets of the tensor {name!r:.200} do not fit each other")
