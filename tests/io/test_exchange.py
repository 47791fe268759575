import sys

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import NATIVE, assert_close, run_onnx, uneven

import jaxquant as jq

TYPES = gguf.GGMLQuantizationType


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("tokens", ["a", "b"])
    for name, (x, kind) in tensors.items():
        writer.add_tensor(name, gguf.quantize(np.asarray(x), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("kind", [TYPES.Q8_0, TYPES.Q4_0], ids=["Q8_0", "Q4_0"])
def test_gguf_blocks_are_exact_and_run_natively(tmp_path, kernel, kind):
    w = np.array(uneven(37, 96))
    w[0], w[1] = 0, w[1] * 1e-5  # Scales of zero, and subnormal ones.
    shapes = {"w": w, "one block": w[:, :32], "experts": w[:36].reshape(3, 12, 96), "row": w[5]}
    expected = write_gguf(tmp_path / "m", {name: (x, kind) for name, x in shapes.items()})
    loaded = jq.load_gguf(tmp_path / "m")
    for name, q in loaded.items():
        assert np.asarray(q.dequantize()).tobytes() == expected[name].tobytes()
        assert q.shape == shapes[name].shape
        assert q.nbytes == q.size // 32 * gguf.GGML_QUANT_SIZES[kind][1]
    layer = jax.jit(jq.lift(lambda w, x: x @ w.T, strict=True))
    for name, rows in [("w", 1), ("w", 9), ("one block", 2)]:
        x = uneven(rows, loaded[name].shape[1])
        assert ("jaxquant_dot" in layer.lower(loaded[name], x).as_text()) == (kernel in NATIVE)
        assert_close(layer(loaded[name], x), np.float64(x) @ expected[name].T)


def test_other_gguf_types_are_floats_with_one_notice(tmp_path):
    kinds = [TYPES.Q4_1, TYPES.Q5_0, TYPES.Q5_0, TYPES.F32, TYPES.F16, TYPES.BF16]
    tensors = {str(i): (uneven(2, 64, seed=i), kind) for i, kind in enumerate(kinds)}
    expected = write_gguf(tmp_path / "m", tensors)
    with pytest.warns(UserWarning, match=r"float32: Q4_1 \(1\), Q5_0 \(2\)\.") as caught:
        loaded = jq.load_gguf(tmp_path / "m")
    assert len(caught) == 1
    assert [x.dtype for x in loaded.values()] == ["float32"] * 4 + ["float16", "bfloat16"]
    for name, x in loaded.items():
        np.testing.assert_array_equal(np.float32(x), expected[name])


def test_a_truncated_gguf_file_and_a_missing_package(tmp_path, monkeypatch):
    write_gguf(path := tmp_path / "m", {"w": (uneven(16, 32), TYPES.Q8_0)})
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="not a whole GGUF file"):
            jq.load_gguf(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install gguf"):
        jq.load_gguf(path)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4", "uint4"])
@pytest.mark.parametrize(
    ("attributes", "options", "shape"),
    [
        ({}, {}, ()),
        ({}, {}, (1,)),
        ({"axis": 1}, {"reduce_axis": (0, 2)}, (6,)),
        ({"axis": 1, "block_size": 4}, {"reduce_axis": 1, "group_size": 4}, (6, 2, 3)),
    ],
    ids=["tensor", "tensor as a vector", "channel", "blocked"],
)
def test_onnx_codes_go_both_ways(dtype, attributes, options, shape):
    rng, info = np.random.default_rng(0), jnp.iinfo(dtype)
    codes, zero = (
        rng.integers(info.min, info.max + 1, s).astype(dtype) for s in ((6, 6, 3), shape)
    )
    feed = {"x": codes, "scale": np.float32(rng.uniform(0.1, 2, shape)), "zero": zero}
    scheme = jq.Scheme(dtype, symmetric=False, **options)
    q = jq.QArray.from_codes(codes, scheme, scale=feed["scale"], zero_point=zero)
    np.testing.assert_array_equal(q.dequantize(), run_onnx("DequantizeLinear", feed, **attributes))
    for ours, theirs in zip((q.int_repr(), q.scale, q.zero_point), feed.values(), strict=True):
        np.testing.assert_array_equal(np.reshape(ours, np.shape(theirs)), np.float32(theirs))


def test_a_vector_must_have_the_length_of_the_channels():
    with pytest.raises(ValueError, match=r"needs \(1, 3\)"):
        jq.QArray.from_codes(np.ones((2, 3), int), jq.Scheme(reduce_axis=0), scale=np.ones(2))
