import doctest
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import jaxquant as jq
from jaxquant._lift import rules

ROOT = pathlib.Path(__file__).parents[1]
CODE = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
}


@pytest.mark.parametrize("page", CODE)
def test_the_code_on_a_page_runs_and_its_assertions_hold(page, monkeypatch, standard_promotion):
    monkeypatch.setattr(rules, "_REGISTERED", {})
    exec(compile(CODE[page], page, "exec"), {"__name__": "page"})


def test_the_examples_in_docstrings():
    runner = doctest.DocTestRunner()
    for name in jq.__all__:
        for test in doctest.DocTestFinder().find(
            getattr(jq, name), globs={"jq": jq, "jnp": jnp, "jax": jax}
        ):
            runner.run(test)
    assert runner.tries > 0 and runner.failures == 0
