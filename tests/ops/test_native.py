import concurrent.futures
import functools
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from host import cpu_has, needs_compiler
from jax import lax
from oracles import NATIVE, PER_ROW, assert_close, decoded, largest_temporary, per_element, uneven

import jaxquant as jq
from jaxquant._array import packing
from jaxquant._array.formats import FORMATS
from jaxquant._ops import native, portable
from jaxquant._ops.code_dot import code_dot
from jaxquant._ops.quantize_rows import quantize_rows

# (batch, m, k, n): around every tile, panel and thread boundary.
SHAPES = [
    *[(1, 1, 1, 1), (1, 1, 5, 3), (1, 2, 33, 65), (3, 3, 127, 31), (1, 4, 1001, 777)],
    *[(1, 1, 391, 4099), (1, 2, 16391, 9), (1, 5, 3, 17), (2, 7, 259, 257), (1, 13, 1031, 530)],
    *[(1, 389, 67, 71), (1, 17, 263, 4001), (2, 35, 4163, 45), (1, 97, 1100, 300)],
    *[(1, 1, 779, 8197), (2, 6, 391, 137), (1, 7, 449, 70)],
]


def operands(shape, dtype, transposed):
    batch, m, k, n = shape
    rng = np.random.default_rng(shape)
    x = rng.integers(-128, 128, (batch, m, k)).astype(np.int8)
    w = rng.integers(-128, 128, (batch, k, n))
    x[:, 0], w[..., 0], w[..., -1] = -128, -128, 127
    stored = (w + 128 * (dtype == "uint8")).astype(dtype)
    return x, stored.swapaxes(1, 2) if transposed else stored, x.astype(np.float64) @ w


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_odd_shapes_agree_with_numpy_and_with_xla(kernel, shape, dtype, transposed):
    x, w, expected = operands(shape, dtype, transposed)
    layout = portable.Layout(FORMATS[dtype], transposed)
    sums = code_dot(x, w, layout=layout)
    np.testing.assert_array_equal(sums, expected)
    plain = portable.direct(x, w, layout=layout, precision=None)
    np.testing.assert_array_equal(sums, plain)
    assert_close(code_dot(x / np.float32(8), w, layout=layout), expected / 8)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 4, 5])
def test_tiny_and_huge_float_inputs_are_exact_side_by_side(kernel, rows, transposed):
    """A stream's sums are 2**24 times too large on their way."""
    x, w, expected = operands((1, rows, 779, 700), "int8", transposed)
    layout = portable.Layout(FORMATS["int8"], transposed)
    for powers in np.resize([-126, 103, 56, 0, 57, -103, 81], (7, rows)):
        sizes = np.ldexp(np.float32(1), powers)[:, None]
        np.testing.assert_array_equal(code_dot(x * sizes, w, layout=layout), expected * sizes)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [5, 16, 50])
def test_sums_at_the_edge_of_16_bits_are_exact(kernel, rows, transposed):
    """Without VNNI, eight neighbours meet in two 16-bit sums, unless they are too large."""
    rng, length = np.random.default_rng(rows), 4099
    x = rng.integers(-9, 10, (rows, length))
    edges = [-128, -127, -66, -65, -64, -64, -63, -1, 0, 1, 63, 64, 64, 65, 66, 127]
    # Few enough that the kernel does not turn to its wider product.
    for row, start in rng.integers((rows, 512), size=(30 * rows, 2)):
        near = rng.integers(63, 66, 8) * rng.choice([-1, 1], rng.choice([1, 8]))
        x[row, 8 * start : 8 * start + 8] = near if start % 2 else rng.choice(edges, 8)
    # For each row, the weights that make every partial sum largest, and smallest.
    w = np.concatenate([np.where(x > 0, 127, -128), np.where(x > 0, -128, 127)])
    stored = (w if transposed else w.T).astype(np.int8)[None]
    layout = portable.Layout(FORMATS["int8"], transposed)
    sums = code_dot(x.astype(np.int8)[None], stored, layout=layout)
    np.testing.assert_array_equal(sums[0], x @ w.T)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "code", "longest"), [("int4", -8, 16384), ("uint4", 15, 8738)])
def test_int8_times_four_bits_is_exact_at_any_length(kernel, dtype, code, longest, transposed):
    """The kernel takes a sum only if float32 holds it whole."""
    format, summed = FORMATS[dtype], 1 + transposed
    for rows, length in [(1, longest), (7, longest), (7, 2 * longest + 1)]:
        x, w = np.full((1, rows, length), -128, np.int8), np.full((1, length, 3), code, np.int8)
        x[0, 1:, 0], x[0, 2:, 1::2], w[0, 0, 1:] = -127, 127, 1
        packed = packing.Packed(summed, length)
        stored = packing.pack(w.swapaxes(1, 2) if transposed else w, summed, 1, format)
        fn = jax.jit(
            functools.partial(code_dot, layout=portable.Layout(format, transposed, packed))
        )
        natively = "jaxquant_dot" in fn.lower(x, stored).as_text()
        assert natively == (kernel in NATIVE and length == longest)
        np.testing.assert_array_equal(fn(x, stored), x.astype(np.int32) @ w, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [1, 31, 1000])
def test_activations_get_the_very_codes_of_quantize(kernel, dtype, length):
    x = np.array(uneven(40, length)) * np.float32(np.logspace(-39, 37, 40))[:, None]
    x[20], x[21], x[22, 0], x[23, 0], x[24, 0] = 0, np.inf, np.nan, -np.inf, 3e38
    x[25] = (np.arange(length) % 254 - 126.5) * np.float32(0.0371)  # Near ties.
    x[25, 0] = 127 * np.float32(0.0371)
    expected = jq.quantize(x.astype(dtype), PER_ROW)
    for fn in (quantize_rows, jax.vmap(quantize_rows)):
        values, scale = fn(x.astype(dtype))
        np.testing.assert_array_equal(values, expected.values)
        np.testing.assert_array_equal(scale, expected.scale)


def test_the_chosen_kernel_is_the_one_compiled(kernel):
    text = jax.jit(jq.matmul).lower(np.ones((2, 8)), jq.quantize(np.ones((8, 4)))).as_text()
    assert kernel in (jq.cpu_kernel(), jax.default_backend())
    assert (f'kernel = "{kernel}"' in text) == ("jaxquant_dot" in text) == (kernel in NATIVE)


@needs_compiler
def test_an_install_with_a_compiler_has_every_kernel_that_the_cpu_can_run():
    expected = [name for name in ("avx512_vnni", "avx2") if cpu_has(name)]
    assert native.available_kernels() == (*expected, "portable"), "run pip install again"


@needs_compiler
def test_amx_is_asked_for_by_the_first_product_that_suits_it():
    if not cpu_has("amx_int8"):
        pytest.skip("needs AMX")
    script = """
import ctypes, numpy as np
from jaxquant._array.formats import FORMATS
from jaxquant._ops import code_dot, portable
for rows in (4, 64):
    x, w = np.ones((1, rows, 512), np.int8), np.ones((1, 512, 512), np.int8)
    sums = np.asarray(code_dot.code_dot(x, w, layout=portable.Layout(FORMATS["int8"], False)))
    permitted = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(158, 0x1022, ctypes.byref(permitted))  # ARCH_GET_XCOMP_PERM
    print(*np.unique(sums), permitted.value >> 18 & 1)
"""
    env = {**os.environ, "JAXQUANT_CPU_KERNEL": "", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert done.stdout.splitlines() == ["512 0", "512 1"], done.stderr


GROUPED = {
    "w4a8": (
        jq.Scheme("int4", symmetric=False, group_size=32, reduce_axis=0, scale_dtype="bfloat16"),
        True,
    ),
    "uint4": (jq.Scheme("uint4", symmetric=False, group_size=8, reduce_axis=0), False),
    "int4": (jq.Scheme("int4", reduce_axis=0), False),
    "nf4": (jq.Scheme("nf4", group_size=64, reduce_axis=0, scale_dtype="float16"), True),
    "mxfp4": (
        jq.Scheme("float4_e2m1fn", group_size=32, reduce_axis=0, scale_dtype="float8_e8m0fnu"),
        False,
    ),
    "uint8": (jq.Scheme("uint8", symmetric=False, group_size=16, reduce_axis=0), False),
    "affine int4": (jq.Scheme("int4", symmetric=False, reduce_axis=0), True),
    "affine uint4": (jq.Scheme("uint4", symmetric=False, reduce_axis=0), True),
    "uint8 channels": (jq.Scheme("uint8", symmetric=False, reduce_axis=0), False),
    "int8": (jq.Scheme("int8", group_size=32, reduce_axis=0, scale_dtype="float16"), False),
}


@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_and_four_bit_weights_run_natively(kernel, name, transposed):
    (scheme, int8_inputs), layer = GROUPED[name], lambda w, x: x @ (w.T if transposed else w)
    weight = jq.Scheme(**vars(scheme) | {"reduce_axis": "contracting"})
    rule = jq.Rule(
        "*", weight=weight, activation=jq.Scheme(reduce_axis="contracting") if int8_inputs else None
    )
    w, xs = (
        uneven(*(70, 301)[:: 1 if transposed else -1]),
        [uneven(3, 301), uneven(9, 301).at[4, 2].set(np.nan)],
    )
    q = jq.quantize_params(layer, w, xs[0], recipe=rule)
    fn = jax.jit(jq.lift(lambda w, xs: [layer(w, x) for x in xs]))
    # A zero point per channel needs the sums of the input's rows, which are a product too.
    products = 4 if name.startswith("affine") else 2
    assert fn.lower(q, xs).as_text().count("@jaxquant_dot") == products * (kernel in NATIVE)
    inputs = [decoded(jq.quantize(x, PER_ROW) if int8_inputs else x) for x in xs]
    assert_close(fn(q, xs), [layer(decoded(q), x) for x in inputs])


@pytest.mark.parametrize(
    ("format", "group_size"), [("nf4", 64), ("int4", 16), ("int4", None), ("int8", 32)]
)
def test_an_infinite_input_keeps_its_sign_without_a_zero_point(kernel, format, group_size):
    w, x = uneven(70, 41), uneven(5, 70).at[0, 3].set(np.inf)
    w = w.at[3].set(abs(w).max(0) * np.resize(np.float32([1, -1]), 41))
    q = jq.quantize(w, jq.Scheme(format, reduce_axis=0, group_size=group_size))
    turned = jq.quantize(w.T, jq.Scheme(format, reduce_axis=1, group_size=group_size))
    products = lambda q, turned: [jq.matmul(x[:m], p) for m in (1, 4, 5) for p in (q, turned.T)]
    for y in jax.jit(products)(q, turned):
        np.testing.assert_array_equal(y[0], np.resize([np.inf, -np.inf], 41))
        assert np.isfinite(y[1:]).all()


def with_zeros_as(code, q):
    """Files and other libraries can give a block of zeros any zero point."""
    zero = np.where(q.scale == 1, code, q.zero_point)
    codes = np.where(per_element(q.scale, q) == 1, code, q.int_repr())
    return jq.QArray.from_codes(codes, q.scheme, scale=q.scale, zero_point=zero)


@pytest.mark.parametrize(("dtype", "lowest"), [("int4", -8), ("int8", -128), ("uint8", 0)])
@pytest.mark.parametrize(("axis", "group_size"), [(0, 16), (0, 64), (0, None), (1, None)])
def test_blocks_of_zeros_add_nothing_though_their_scale_is_one(
    kernel, dtype, lowest, axis, group_size
):
    w, x = np.array(uneven(448, 40)) / np.float32(1e6), np.abs(uneven(5, 448))
    w[:128] = w[:, 0] = 0
    scheme = lambda axis: jq.Scheme(dtype, symmetric=False, reduce_axis=axis, group_size=group_size)
    q, turned = jq.quantize(w, scheme(axis)), jq.quantize(w.T, scheme(1 - axis))
    if axis == 0:
        q, turned = with_zeros_as(lowest, q), with_zeros_as(lowest, turned)

    def products(q, turned, x):
        ys = [jq.matmul(x[:m], p) for m in (1, 4, 5) for p in (q, turned.T)]
        return ys, jax.vjp(lambda x: jq.matmul(x, q), x)[1](x[:, :40])[0]

    ys, gradient = jax.jit(products)(q, turned, x)
    for y in ys:
        assert_close(y, decoded(x[: len(y)]) @ decoded(q))
        assert axis == 1 or not np.asarray(y)[:, 0].any()
    assert_close(gradient, decoded(x[:, :40]) @ decoded(q).T)


def test_a_weight_of_zeros_with_one_zero_point_gives_zeros(kernel):
    q = jq.quantize(np.zeros((448, 40), np.float32), jq.Scheme("uint8", symmetric=False))
    np.testing.assert_array_equal(jq.matmul(np.abs(uneven(3, 448)), with_zeros_as(0, q)), 0)


@pytest.mark.parametrize("recipe", ["w8", "w4a8"])
def test_a_tied_embedding_is_multiplied_natively(kernel, recipe):
    model, tokens = lambda w, tokens: w[tokens] @ w.T, np.arange(3)
    q = jq.quantize_params(model, uneven(300, 64), tokens, recipe=recipe)
    text = jax.jit(jq.lift(model)).lower(q, tokens).as_text()
    assert ("@jaxquant_dot" in text) == (kernel in NATIVE)


@pytest.mark.parametrize("recipe", ["w8", "w4", "w4a8"])
def test_bfloat16_inputs_go_straight_to_the_kernel(kernel, recipe):
    layer, x = lambda w, x: x @ w, uneven(6, 96, dtype="bfloat16")
    q = jq.quantize_params(layer, uneven(96, 40, dtype="bfloat16"), x, recipe=recipe)
    fn = jax.jit(jq.lift(layer))
    calls = [line for line in fn.lower(q, x).as_text().splitlines() if "@jaxquant_dot" in line]
    assert ["(tensor<1x6x96xbf16>" in call for call in calls] == [True] * (kernel in NATIVE)
    assert fn(q, x).dtype == x.dtype
    assert_close(fn(q, x), decoded(x) @ decoded(q), 0.02)


@pytest.mark.parametrize("dtype", ["int4", "nf4"])
def test_a_cpu_rounds_bfloat16_inputs_to_int8_and_no_further(kernel, dtype):
    if kernel not in (*NATIVE, "portable"):
        pytest.skip("an accelerator multiplies in bfloat16")
    layer, x = lambda w, x: x @ w, uneven(8, 512, dtype="bfloat16")
    scheme = jq.Scheme(dtype, reduce_axis=0, group_size=32)
    rule = jq.Rule("*", weight=scheme, activation=jq.Scheme(reduce_axis="contracting"))
    q = jq.quantize_params(layer, uneven(512, 64, dtype="bfloat16"), x, recipe=rule)
    rounded = jq.quantize(x.astype("float32"), PER_ROW)
    expected = (decoded(rounded) @ decoded(q.astype("float32"))).astype(x.dtype)
    assert np.mean(np.asarray(jax.jit(jq.lift(layer))(q, x)) != expected) < 0.01


@pytest.mark.parametrize("recipe", ["w8a8", "w4a8"])
@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: lax.scan(lambda x, w: (x @ w / 32, None), x, w)[0],
        lambda w, x: lax.scan(
            jax.checkpoint(lambda x, w: (x @ w.T / 32, None)), x, w, reverse=True
        )[0],
        lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i] / 32, x),
        lambda w, x: x @ w[2] @ w[0],
    ],
)
def test_a_layer_is_read_from_its_stack_in_place(kernel, fn, recipe):
    x = uneven(2, 512)
    q = jq.quantize_params(fn, uneven(3, 512, 512), x, recipe=recipe)
    assert_close(jax.jit(jq.lift(fn, strict=True))(q, x), fn(q.dequantize(), x), 0.05)
    if kernel in NATIVE:
        assert largest_temporary(jq.lift(fn), q, x) < q.scale.nbytes / 3 + 4 * x.nbytes


@pytest.mark.parametrize("recipe", ["w8a8", "w4a8", "nf4"])
@pytest.mark.parametrize("rows", [1, 3, 53])
def test_calls_from_several_threads(kernel, recipe, rows):
    """The bits must not depend on which thread takes which piece."""
    layer, x = lambda w, x: x @ w, uneven(rows, 1001)
    q, fn = jq.quantize_params(layer, uneven(1001, 777), x, recipe=recipe), jax.jit(jq.lift(layer))
    expected = np.asarray(fn(q, x))
    assert_close(expected, decoded(x) @ decoded(q), 0.02)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for out in pool.map(lambda _: np.asarray(fn(q, x)), range(64)):
            np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("length", [1 << 17, 1 << 19])
def test_more_groups_than_the_scratch_memory_holds(kernel, length):
    q = jq.quantize(uneven(4, length), jq.Scheme(reduce_axis=1, group_size=8))
    x = uneven(length)
    assert_close(q @ x, decoded(q) @ decoded(x), 1e-3)


def test_a_result_large_enough_for_huge_pages_is_whole(kernel):
    x, w, expected = operands((1, 171, 5, 50257), "int8", False)
    sums = code_dot(x, w, layout=portable.Layout(FORMATS["int8"], False))
    assert sums.nbytes > 32 << 20 and np.array_equal(sums, expected)


@pytest.mark.parametrize("dtype", ["int8", "float32", "bfloat16"])
@pytest.mark.parametrize(("batch", "rows"), [(2, 90_001), (5, 15_001)])
def test_more_rows_than_one_workspace_holds(kernel, dtype, batch, rows):
    x, w, _ = operands((batch, rows, 7, 3), "int8", False)
    layout = portable.Layout(FORMATS["int8"], False)
    for own in (x, x[:1]):
        sums = code_dot(own.astype(dtype), w, layout=layout)
        np.testing.assert_array_equal(sums, own.astype(np.int32) @ w)


@pytest.mark.parametrize("recipe", ["w8", "w8a8", "w4a8"])
def test_an_input_is_not_copied_for_each_head(kernel, recipe):
    layer = lambda w, x: jax.numpy.einsum("td,hdk->htk", x, w)
    x = uneven(100, 256)
    q = jq.quantize_params(layer, uneven(8 * 256, 8).reshape(8, 256, 8), x, recipe=recipe)
    rounded = decoded(x if recipe == "w8" else jq.quantize(x, PER_ROW))
    assert_close(jq.lift(layer)(q, x), rounded @ decoded(q))
    assert_close(
        jax.grad(lambda x: jq.lift(layer)(q, x).sum())(x),
        np.ones((100, 1)) * decoded(q).sum((0, 2)),
    )
    if kernel in NATIVE:
        assert largest_temporary(jq.lift(layer), q, x) < 2 * x.nbytes


@pytest.mark.parametrize(
    ("recipe", "head"), [("w4", 40), ("w4a8", 32), ("w4a8", 80), ("nf4", 64), ("nf4", 96)]
)
def test_groups_that_end_with_each_head_run_natively(kernel, recipe, head):
    layer = lambda w, x: jax.numpy.einsum("thk,hkd->td", x, w)
    x = uneven(3, 5 * head).reshape(3, 5, head)
    q = jq.quantize_params(layer, uneven(5 * head, 70).reshape(5, head, 70), x, recipe=recipe)
    fn = jax.jit(jq.lift(layer))
    assert ("@jaxquant_dot" in fn.lower(q, x).as_text()) == (kernel in NATIVE)
    rows = x.reshape(3, -1)
    rounded = decoded(jq.quantize(rows, PER_ROW) if recipe == "w4a8" else rows)
    assert_close(fn(q, x), rounded @ decoded(q).reshape(-1, 70))


@pytest.mark.parametrize("recipe", ["w8a8", "w4a8"])
def test_each_of_very_many_rows_keeps_its_own_scale(kernel, recipe):
    x, layer = uneven(40, 50_001).T, lambda w, x: x @ w
    q = jq.quantize_params(layer, uneven(40, 128), x[:1], recipe=recipe)
    assert_close(jq.lift(layer)(q, x), decoded(jq.quantize(x, PER_ROW)) @ decoded(q))


def test_an_unknown_kernel_lists_the_choices(monkeypatch):
    monkeypatch.setenv("JAXQUANT_CPU_KERNEL", "avx3")
    with pytest.raises(ValueError, match=r"'avx3'.*portable"):
        jq.cpu_kernel()


def test_without_the_library_there_is_one_notice_and_the_right_result():
    script = """
import numpy as np, jaxquant as jq
jq._ops.native._LIBRARY = "missing.so"
for rows in (1, 2):
    print(jq.matmul(np.ones((rows, 2)), jq.quantize(np.full((2, 1), 127.0))).sum(), jq.cpu_kernel())
"""
    env = {**os.environ, "JAXQUANT_CPU_KERNEL": "", "PYTHONWARNINGS": "always"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert done.stdout.split() == ["254.0", "portable", "508.0", "portable"]
    assert done.stderr.count("portable CPU path") == 1
