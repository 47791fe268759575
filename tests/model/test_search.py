import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import uneven

import jaxquant as jq

X = uneven(40, 64)
# The second name would be a character class in a glob.
PARAMS = {"loud": uneven(64, 64), "quiet[0]": uneven(64, 64, seed=1), "bias": uneven(64)}


def model(p, x):
    return x @ p["loud"] + x @ p["quiet[0]"] / 100 + p["bias"][None]


def search(**budget):
    return jq.search_recipe(model, PARAMS, [(X,)], **budget)


def outcome(recipe, data=None):
    qparams = jq.quantize_params(model, PARAMS, X, recipe=recipe, data=data)
    expected, actual = np.asarray(model(PARAMS, X)), np.asarray(model(jq.dequantize(qparams), X))
    error = ((actual - expected) ** 2).sum() / (expected**2).sum()
    return qparams, sum(leaf.nbytes for leaf in jax.tree.leaves(qparams)), error


def test_bytes_go_to_the_layer_that_matters():
    recipe = jq.Recipe.from_json(search(max_bytes=7000).to_json())
    for data in (None, [(X,)]):
        qparams, size, error = outcome(recipe, data)
        assert [qparams[name].scheme.dtype for name in ("loud", "quiet[0]")] == ["int8", "int2"]
        assert size <= 7000 and error < outcome("w4")[2] / 10


def test_an_error_budget_is_met_with_no_bytes_to_spare():
    sizes = []
    for budget in (1e-7, 1e-3, 0.05):
        _, size, error = outcome(search(max_error=budget))
        assert error <= budget
        sizes.append(size)
    assert sizes[0] > outcome("w8")[1] > sizes[1] > outcome("w4")[1] > sizes[2]


@pytest.mark.parametrize(
    ("budget", "name"),
    [
        ({"max_bytes": 100}, "max_bytes"),
        ({"max_error": 0}, "max_error"),
        ({"max_bytes": 5000, "max_error": 1e-6}, "max_error"),
    ],
)
def test_a_budget_that_cannot_be_met_names_one_that_can(budget, name):
    with pytest.raises(ValueError, match="cannot be met") as caught:
        search(**budget)
    budget = budget | {name: float(re.search(rf"pass {name}=(\S+) or more", str(caught.value))[1])}
    _, size, error = outcome(search(**budget))
    assert size <= budget.get("max_bytes", np.inf) and error <= budget.get("max_error", np.inf)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (search, "needs a budget"),
        (lambda: search(max_bytes="1MB"), "must be a number"),
        (
            lambda: search(max_error=0.1, metric=lambda a, b: -jnp.abs(a - b).mean()),
            "lower is better",
        ),
        (lambda: jq.search_recipe(jnp.add, X, [(X,)], max_bytes=9), "nothing to search"),
        (lambda: jq.search_recipe(model, PARAMS, [(X * jnp.nan,)], max_bytes=7000), "NaN"),
    ],
)
def test_mistakes_name_the_cause_and_the_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
