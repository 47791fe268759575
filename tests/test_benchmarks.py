import pathlib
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
