import os
import pathlib
import runpy
import subprocess
import sys

import pytest
from host import cpu_has, needs_compiler

FOLDER = pathlib.Path(__file__).parents[1] / "benchmarks"


@pytest.mark.once
@pytest.mark.parametrize("name", ["gpt2_presets", "loading", "resnet"])
def test_a_benchmark_finds_the_examples_that_it_imports(name):
    command = [sys.executable, "-c", f"from {name} import main"]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows 1 0", "'0' is not a whole number from 1 up"),
        ("--rows 1,16", "with spaces"),
        ("--shapes 8x8,16x16", "with spaces"),
        ("--rounds -1", "'-1' is not a whole number"),
        ("--shapes 0x8", "'0' is not a whole number"),
        ("--shapes 768", "as in 768x3072"),
        ("--chart a.txt", "no image file"),
        ("--chart missing/a.png", "folder that can be written"),
    ],
)
def test_the_matmul_benchmark_refuses_bad_arguments_first(arguments, message, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setitem(sys.modules, "peers", object())  # It would need Qwix.
    monkeypatch.setattr(sys, "argv", ["matmul.py", *arguments.split()])
    with pytest.raises(SystemExit):
        runpy.run_path(FOLDER / "matmul.py")["main"]()
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@needs_compiler
@pytest.mark.once
def test_as_cpu_hides_instructions_from_other_libraries(tmp_path):
    library = tmp_path / "as_cpu.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", FOLDER / "as_cpu.c", "-ldl", "-o", library], check=True
    )
    ask = (
        "from numpy._core._multiarray_umath import __cpu_features__ as has;"
        "print(*(name for name in ('AVX2', 'AVX512F', 'AVX512VNNI') if has[name]))"
    )

    def run(name, code=ask):
        environment = os.environ | {"LD_PRELOAD": str(library), "AS_CPU": name}
        command = [sys.executable, "-X", "faulthandler", "-c", code]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if "cannot trap CPUID" in done.stderr or not cpu_has("avx2"):
            pytest.skip("needs AVX2, and a CPU that can trap CPUID")
        return done.stdout.strip() or done.stderr

    assert "set AS_CPU to" in run("zen")
    assert run("avx2") == "AVX2"
    assert ("AVX2 AVX512F" if cpu_has("avx512bw") else "has less") in run("skylake")
    assert "VNNI" not in run("skylake")
    assert "Segmentation fault" in run("avx2", "import ctypes; ctypes.string_at(0)")
