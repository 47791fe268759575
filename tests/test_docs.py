import doctest
import importlib.util
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from jaxquant._lift import rules

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
needs_torch = lambda block: "import torch" in block


@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, monkeypatch, standard_promotion):
    monkeypatch.setattr(rules, "_REGISTERED", {})
    code = "".join(block for block in PAGES[page] if not needs_torch(block))
    exec(compile(code, page, "exec"), {"__name__": "page"})


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_the_pytorch_examples():
    narrow = """
scale = torch.nn.Parameter(torch.full((8,), 0.3, dtype=torch.bfloat16))
codes = w.to(torch.float8_e4m3fn)
q = jq.QArray.from_codes(codes, jq.Scheme("float8_e4m3fn", reduce_axis=1), scale=scale)
assert ((codes.float() * scale.float()[:, None]).detach().numpy() == q.dequantize()).all()
"""
    subprocess.run([sys.executable, "-c", "".join(PAGES["exchange.md"]) + narrow], check=True)


def test_the_examples_in_docstrings():
    runner = doctest.DocTestRunner()
    for name in jq.__all__:
        for test in doctest.DocTestFinder().find(
            getattr(jq, name), globs={"jq": jq, "jnp": jnp, "jax": jax}
        ):
            runner.run(test)
    assert runner.tries > 0 and runner.failures == 0
