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


def test_the_memory_benchmark_counts_what_the_backward_pass_keeps(monkeypatch, capsys):
    main = runpy.run_path(FOLDER / "temporaries.py")["main"]
    for name, value in {"PRESETS": ("w8",), "LAYERS": 4, "SIZE": 64, "ROWS": 4096}.items():
        monkeypatch.setitem(main.__globals__, name, value)
    monkeypatch.setattr(sys, "argv", ["temporaries.py"])
    main()
    megabytes = capsys.readouterr().out.rpartition("with backward")[2].split()
    # The results of three layers, of about 1 MB each, wait for their gradients.
    assert len(megabytes) == 2 and all(3 < float(size) < 10 for size in megabytes)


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


def test_a_ratio_pairs_the_rounds_and_gives_the_sign_tests_interval():
    paired_ratio = runpy.run_path(FOLDER / "measuring.py")["paired_ratio"]
    # Of 15 tosses, 3 or fewer are heads 1.8% of the time, and 4 or fewer 5.9%.
    ratios = [9, 2, 14, 7, 1, 12, 5, 15, 3, 10, 8, 13, 4, 11, 6]
    theirs = [2.0**i for i in range(15)]
    ours = [ratio * time for ratio, time in zip(ratios, theirs, strict=True)]
    assert paired_ratio(ours, theirs) == "8.00 (4.00-12.00)"
    assert paired_ratio(ours[:5], theirs[:5]) == "7.00 (1.00-14.00)"
    assert paired_ratio(ours[:4], theirs[:4]) == "8.00"


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="counts Linux's page faults")
def test_onnx_runtime_is_not_timed_while_it_first_touches_memory():
    code = """
import resource, sys
sys.modules["qwix"] = object()
import measuring, numpy as np, peers
measuring.MOST_COPIES = 16
run = peers.with_dynamic_quantize_matmul(np.ones((32, 4096), "f4"))(np.ones((256, 32), "f4"))
faults = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_minflt
before = faults()
for _ in range(16):
    run()
print(faults() - before)
"""
    environment = os.environ | {"GLIBC_TUNABLES": ""}  # Huge pages would hide the faults.
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=FOLDER, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 1024  # The pages of one result.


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
