import pathlib
import runpy
import subprocess
import sys

import pytest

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
