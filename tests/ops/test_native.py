import concurrent.futures
import os
import pathlib
import platform
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from oracles import PER_ROW, assert_close, uneven

import jaxquant as jq
from jaxquant._array.formats import FORMATS
from jaxquant._ops import native, portable
from jaxquant._ops.code_dot import code_dot
from jaxquant._ops.quantize_rows import quantize_rows_p

HERE = pathlib.Path(__file__).parent
CAN_BUILD = platform.machine() == "x86_64" and sys.platform == "linux" and shutil.which("g++")
# (batch, m, k, n): around every tile, panel and thread boundary.
SHAPES = [
    *[(1, 1, 1, 1), (1, 1, 5, 3), (1, 2, 33, 65), (3, 3, 127, 31), (1, 4, 1001, 777)],
    *[(1, 1, 391, 4099), (1, 2, 16391, 9), (1, 5, 3, 17), (2, 7, 259, 257), (1, 13, 1031, 530)],
    (1, 389, 67, 71),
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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [1, 31, 1000])
def test_activations_get_the_very_codes_of_quantize(kernel, dtype, length):
    x = np.array(uneven(40, length)) * np.float32(np.logspace(-39, 37, 40))[:, None]
    x[20], x[21], x[22, 0], x[23, 0], x[24, 0] = 0, np.inf, np.nan, -np.inf, 3e38
    x[25] = (np.arange(length) % 254 - 126.5) * np.float32(0.0371)  # Near ties.
    x[25, 0] = 127 * np.float32(0.0371)
    expected = jq.quantize(x.astype(dtype), PER_ROW)
    for fn in (quantize_rows_p.bind, jax.vmap(quantize_rows_p.bind)):
        values, scale = fn(x.astype(dtype))
        np.testing.assert_array_equal(values, expected.values)
        np.testing.assert_array_equal(scale, expected.scale)


def test_the_chosen_kernel_is_the_one_compiled(kernel):
    text = jax.jit(jq.matmul).lower(np.ones((2, 8)), jq.quantize(np.ones((8, 4)))).as_text()
    assert jq.cpu_kernel() == kernel
    assert (f'kernel = "{kernel}"' in text) == ("jaxquant_dot" in text) == (kernel != "portable")


@pytest.mark.skipif(not CAN_BUILD, reason="the native kernel cannot be built here")
def test_an_install_with_a_compiler_has_every_kernel_that_the_cpu_can_run():
    flags = pathlib.Path("/proc/cpuinfo").read_text().split()
    expected = [name for name in ("avx512_vnni", "avx2") if name in flags]
    assert native.available_kernels() == (*expected, "portable"), "run pip install again"


def test_calls_from_several_threads(kernel):
    x, w, expected = operands((1, 3, 1001, 777), "int8", False)
    layout = portable.Layout(FORMATS["int8"], False)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for sums in pool.map(lambda _: np.asarray(code_dot(x, w, layout=layout)), range(64)):
            np.testing.assert_array_equal(sums, expected)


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


@pytest.mark.skipif(
    not (CAN_BUILD and pathlib.Path("/usr/include/simde").is_dir()),
    reason="needs g++ and SIMDe (libsimde-dev)",
)
@pytest.mark.parametrize("name", ["Avx2", "Avx512Vnni"])
def test_kernels_under_sanitizers_with_avx512_emulated(name, tmp_path):
    if "avx2" not in native.available_kernels():
        pytest.skip("the emulation runs on AVX2")
    source = HERE.parents[1] / "jaxquant/_ops/kernel"
    command = ["g++", "-std=c++17", "-O1", "-w", "-Wno-psabi", "-mavx2", "-mfma", f"-I{source}"]
    command += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-DRUN=Run{name}"]
    if name == "Avx512Vnni":
        command += ["-include", HERE / "emulate_avx512.h", source / "avx512_vnni.cc"]
    else:
        command += [source / "avx2.cc"]
    subprocess.run([*command, HERE / "check_kernel.cc", "-o", tmp_path / "check"], check=True)
    done = subprocess.run([tmp_path / "check"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0 wrong sums in 1440 products\n", "")
