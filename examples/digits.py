"""A CNN on scikit-learn's digits, in NNX and Linen: float, post-training and QAT accuracy."""

from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxquant as jq

RECIPE = "w8a8-static"
STEPS, QAT_STEPS = 1000, 300

digits = load_digits()
TRAIN_X, TEST_X, TRAIN_Y, TEST_Y = train_test_split(
    np.float32(digits.images[..., None] / 16), digits.target, test_size=0.4, random_state=0
)


def batches(count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows in np.random.default_rng(count).integers(len(TRAIN_X), size=(count, 64)):
        yield TRAIN_X[rows], TRAIN_Y[rows]


def optimizer(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(3e-3 if steps == STEPS else 3e-4, steps))


def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class NnxCnn(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 16, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.second = nnx.Conv(16, 32, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(512, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.second(nnx.relu(self.norm(self.first(x)))))
        return self.head(x.reshape(len(x), -1))


@nnx.jit
def nnx_step(model: NnxCnn, opt: nnx.Optimizer, x: jax.Array, y: jax.Array) -> None:
    opt.update(model, nnx.grad(lambda model: loss(model(x), y))(model))


def train_nnx(model: NnxCnn, steps: int) -> NnxCnn:
    model.train()
    opt = nnx.Optimizer(model, optimizer(steps), wrt=nnx.Param)
    for x, y in batches(steps):
        nnx_step(model, opt, x, y)
    model.eval()
    return model


def with_nnx() -> dict[str, jax.Array]:
    model, x = train_nnx(NnxCnn(nnx.Rngs(0)), STEPS), TRAIN_X[:64]
    quantized = jq.nnx.quantize(model, x, recipe=RECIPE, data=[(x,) for x, _ in batches(8)])
    trained = train_nnx(jq.nnx.qat(model, x, recipe=RECIPE), QAT_STEPS)
    return {
        "float": model(TEST_X),
        "post-training": quantized(TEST_X),
        "QAT": trained(TEST_X),
        "QAT, converted": jq.nnx.convert(trained)(TEST_X),
    }


class LinenCnn(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Conv(16, (3, 3))(x)))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


def with_linen() -> dict[str, jax.Array]:
    @jax.jit
    def step(state: TrainState, stats: Any, x: jax.Array, y: jax.Array) -> tuple[TrainState, Any]:
        def objective(params: Any) -> tuple[jax.Array, Any]:
            logits, new = state.apply_fn({"params": params, **stats}, x, True, mutable=list(stats))
            return loss(logits, y), new

        grads, stats = jax.grad(objective, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads), stats

    def train(module: nn.Module, variables: Any, steps: int) -> Any:
        stats = dict(variables)
        params = stats.pop("params")
        state = TrainState.create(apply_fn=module.apply, params=params, tx=optimizer(steps))
        for x, y in batches(steps):
            state, stats = step(state, stats, x, y)
        return {"params": state.params, **stats}

    module, key, x = LinenCnn(), jax.random.key(0), TRAIN_X[:64]
    variables = train(module, module.init(key, x), STEPS)
    data = [(x,) for x, _ in batches(8)]
    qmodule, qvariables = jq.linen.quantize(module, variables, x, recipe=RECIPE, data=data)
    tmodule = jq.linen.qat(module, RECIPE)
    _, with_ranges = tmodule.apply(variables, x, mutable=True)
    trained = train(tmodule, with_ranges, QAT_STEPS)
    cmodule, cvariables = jq.linen.convert(tmodule, trained, x)
    return {
        "float": module.apply(variables, TEST_X),
        "post-training": qmodule.apply(qvariables, TEST_X),
        "QAT": tmodule.apply(trained, TEST_X),
        "QAT, converted": cmodule.apply(cvariables, TEST_X),
    }


def accuracy(logits: jax.Array) -> float:
    return 100 * float(np.mean(np.argmax(logits, 1) == TEST_Y))


def main() -> None:
    results = with_nnx(), with_linen()
    print(
        f"Accuracy on {len(TEST_Y)} held-out digits, with {RECIPE}\n{'':16}{'NNX':>8}{'Linen':>8}"
    )
    for name in results[0]:
        print(f"{name:16}" + "".join(f"{accuracy(result[name]):7.2f}%" for result in results))


if __name__ == "__main__":
    main()
