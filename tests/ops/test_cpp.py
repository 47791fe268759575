"""Builds parts of the native kernel into programs that check them, under sanitizers."""

import functools
import os
import pathlib
import shutil
import subprocess

import pytest
from host import cpu_has, needs_compiler

pytestmark = needs_compiler

HERE = pathlib.Path(__file__).parent
FOLDER = HERE.parents[1] / "jaxquant/_ops/kernel"
KERNELS = sorted({f.stem for f in FOLDER.glob("*.cc")} - {"handler", "quantize_rows", "schedule"})
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COMMON = ["-std=c++17", "-w", "-Wno-psabi", "-pthread", f"-I{FOLDER}"]
# Forced inlining would take half of the compiler's time, and allocating registers well a quarter.
CHECKED = [*SANITIZERS, "-Og", "-Dalways_inline=unused", "--param=ira-max-conflict-table-size=0"]
# Graviton 2's CPU, which has the dot product and nothing newer.
QEMU = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")]
NEON = ["-march=armv8.2-a+dotprod"]


def needs(feature, *flags):
    if not cpu_has(feature):
        pytest.skip(f"needs {feature}")
    return list(flags)


def x86_flags(name, emulated):
    """AVX-512's vectors and VNNI are emulated on a CPU that lacks them."""
    flags = needs("avx2", *AVX2)
    if name in ("avx2_floats", "avx2"):
        return flags
    if name == "avx512":
        return flags + needs("avx512bw", *AVX512)
    flags += ["-include", HERE / "emulate_vnni.h"]
    if name == "avx2_vnni":
        return flags + ["-mavxvnni"] * cpu_has("avx_vnni")
    if cpu_has("avx512bw"):
        flags += AVX512 + ["-mavx512vnni"] * cpu_has("avx512_vnni")
    elif pathlib.Path("/usr/include/simde").is_dir():
        flags += ["-include", HERE / "emulate_avx512.h"]
    else:
        pytest.skip("needs AVX-512, or SIMDe (libsimde-dev) to emulate it")
    if emulated:
        return [*flags, "-include", HERE / "emulate_amx.h"]
    return flags + (needs("amx_int8", "-DJQ_AMX") if name == "amx" else [])


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """The objects that every kernel of a compiler is linked to, built once."""

    @functools.cache
    def objects(compiler):
        folder, x86 = tmp_path_factory.mktemp("harness"), compiler == "g++"
        for source, flags in [
            (FOLDER / "schedule.cc", CHECKED),
            (FOLDER / "quantize_rows.cc", CHECKED + AVX2 * x86),
            # Sanitizing the plain loops would check nothing of the kernel's.
            (HERE / "check_kernel.cc", ["-O2"] + ["-DJQ_AMX"] * (x86 and cpu_has("amx_int8"))),
        ]:
            subprocess.run([compiler, *COMMON, *flags, "-c", source], cwd=folder, check=True)
        return list(folder.glob("*.o"))

    return objects


@pytest.mark.once
@pytest.mark.parametrize("case", [*KERNELS, "emulated amx"])
def test_kernels_are_exact_under_sanitizers_and_emulation(case, harness, tmp_path):
    *emulated, name = case.split()
    if name.startswith("neon"):
        compiler, runner = "aarch64-linux-gnu-g++", QEMU
        if not (shutil.which(compiler) and shutil.which(runner[0])):
            pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
        flags = NEON
        env = {"ASAN_OPTIONS": "detect_leaks=0", "PATH": os.environ["PATH"]}
    else:
        compiler, runner, flags, env = "g++", [], x86_flags(name, emulated), None
    symbol, program = "k" + name.title().replace("_", ""), tmp_path / "check"
    command = [compiler, *COMMON, *CHECKED, *flags, f"-D{symbol}=kChecked", FOLDER / f"{name}.cc"]
    subprocess.run([*command, *harness(compiler), "-o", program], check=True)
    done = subprocess.run([*runner, program, name], capture_output=True, text=True, env=env)
    products = 882 if name == "amx" else 1109 if "floats" in name else 1110
    assert (done.stdout, done.stderr) == (f"0 wrong sums in {products} products\n", "")


@pytest.mark.once
@pytest.mark.parametrize("name", KERNELS)
def test_clang_accepts_each_kernel(name):
    """It builds them on macOS, and checks more of an unused template than GCC does."""
    if not shutil.which("clang++"):
        pytest.skip("needs clang++")
    if not name.startswith("neon"):
        flags = [*AVX2, *AVX512, "-mavx512vnni", "-mavxvnni", "-DJQ_AMX"]
    elif shutil.which("aarch64-linux-gnu-g++"):
        flags = ["--target=aarch64-linux-gnu", *NEON]
    else:
        pytest.skip("needs the headers of g++-aarch64-linux-gnu")
    command = ["clang++", *COMMON, *flags, "-fsyntax-only", FOLDER / f"{name}.cc"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def output_of(source, tmp_path):
    command = ["g++", *COMMON, *SANITIZERS, HERE / source]
    subprocess.run([*command, "-o", tmp_path / "check"], check=True)
    done = subprocess.run([tmp_path / "check"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_threads_take_each_task_once_and_in_the_order_of_its_stage(tmp_path):
    assert output_of("check_team.cc", tmp_path) == ["0 faults in 1000 jobs"]


def test_a_helper_on_standby_spares_a_waking_and_a_backlog_waits_only_once(tmp_path):
    assert output_of("check_standby.cc", tmp_path) == [
        "leaves: 1 done, 1 woken, 0 readings",
        "stays: 1 done, 1 woken, 3 readings",
        "backlog: 1000 done, 1000 woken, 3 readings",
        "relay: 10 done, 1 woken, 9 readings",
    ]
