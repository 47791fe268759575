"""Rules for `scan` and `while_loop`, which decide what a loop carries as codes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxquant._array import meshes
from jaxquant._array.qarray import carrying_taps
from jaxquant._lift import compat
from jaxquant._lift.values import Named, Values, set_aside
from jaxquant._ops import collectives, layout

if TYPE_CHECKING:
    from jaxquant._lift.interpreter import Interpreter


class _Carry:
    """A loop's carry. QArrays that the body leaves alone stay outside it.

    The others are carried as floats, unless `settle` finds that they can stay QArrays.
    """

    def __init__(
        self, interpreter: Interpreter, eqn: JaxprEqn, body: Any, first: int, init: Values
    ) -> None:
        sources = compat.forwarded(body)
        self._interpreter, self._eqn, self._init = interpreter, eqn, init
        self._fixed = [isinstance(x, Named) and sources[i] == first + i for i, x in enumerate(init)]
        # Those that stay QArrays, each with the axes that need a scale for every position.
        self._quantized: dict[int, set[int]] = {}
        self.full = set_aside(init, self._fixed)[1]

    def settle(self, step: Callable[[Interpreter, Values, Any], Values], xs: Any = None) -> None:
        """Keeps the QArrays that a step gives back in the same form, as when it passes them on.

        `step` takes the whole carry and a slice of `xs`, and is only traced.
        """
        quiet = dataclasses.replace(self._interpreter, strict=False, log=None, observer=None)
        changed: dict[int, set[int]] = {}

        def compare(_: None, sliced: Any) -> tuple[None, None]:
            before = self._moving(quiet, self._init)
            after = self._moving(quiet, step(quiet, self.full(before), sliced)[: len(before)])
            for i, spread in self._quantized.items():
                if _form(before[i]) != _form(after[i]):
                    changed[i] = _finer_axes(before[i], after[i]) - spread
            return None, None

        moving = set_aside(self._init, self._fixed)[0]
        self._quantized = {i: set() for i, x in enumerate(moving) if isinstance(x, Named)}
        # One that becomes float can make another float on the next step.
        while self._quantized:
            anew = functools.partial(compare)  # JAX does not trace one function twice.
            jax.eval_shape(functools.partial(lax.scan, anew, None, xs, None if xs else 1))
            if not changed:
                return
            for i, axes in changed.items():
                if axes:
                    self._quantized[i] |= axes
                else:
                    del self._quantized[i]
            changed.clear()

    def moving(self, values: Values) -> Values:
        return self._moving(self._interpreter, values)

    def _moving(self, interpreter: Interpreter, values: Values) -> Values:
        def carried(i: int, x: Any, var: Any) -> Any:
            if i not in self._quantized or not isinstance(x, Named):
                reason = "the loop changes it, other than to a like part of the same array"
                return interpreter.as_floats([x], [var], self._eqn, reason)[0]
            q = functools.reduce(layout.spread, sorted(self._quantized[i]), x.q)
            # A scale that the devices share at first may not be shared after a step.
            q = collectives.varying(q, meshes.varying_axes(q.values))
            return Named(carrying_taps(layout.normalized(q)), x.name)

        pairs = zip(set_aside(values, self._fixed)[0], self._eqn.outvars, strict=False)
        return [carried(i, x, var) for i, (x, var) in enumerate(pairs)]


def _form(x: Any) -> Any:
    return jax.tree.structure(x), list(map(jax.typeof, jax.tree.leaves(x)))


def _finer_axes(before: Named, after: Any) -> set[int]:
    """The axes along which a step turns one scale into many, as an index under `vmap` does."""
    if not isinstance(after, Named):
        return set()
    old, new = before.q.scale.shape, after.q.scale.shape
    axes = {axis for axis, size in enumerate(old) if size != new[axis]}
    return axes if all(old[a] == 1 and new[a] == after.q.shape[a] for a in axes) else set()


def scan(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    first, count = compat.scan_counts(eqn)
    jaxpr, consts, init = eqn.params["jaxpr"], args[:first], args[first : first + count]
    xs = [
        Named(layout.spread(x.q, 0), x.name) if isinstance(x, Named) else x
        for x in args[first + count :]
    ]
    scanned = lax.iota(jnp.int32, eqn.params["length"]), carrying_taps(xs)

    def run(interpreter: Interpreter, carried: Values, sliced: tuple[jax.Array, Values]) -> Values:
        x = [
            Named(layout.as_layer(x.q, whole.q, sliced[0]), x.name) if isinstance(x, Named) else x
            for x, whole in zip(sliced[1], xs, strict=True)
        ]
        return interpreter.run(jaxpr, [*consts, *carried, *x])

    carry = _Carry(interpreter, eqn, jaxpr, first, init)
    carry.settle(run, scanned)

    def body(moving: Values, sliced: Any) -> tuple[Values, Values]:
        outs = run(interpreter, carry.full(moving), sliced)
        return carry.moving(outs[:count]), carrying_taps(outs[count:])

    def step(state: Any, x: Any) -> tuple[Any, Values]:
        tally, (moving, y) = interpreter.threaded(body)(*state, x)
        return (tally, moving), y

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    last, ys = lax.scan(step, (interpreter.tally, carry.moving(init)), scanned, **options)
    # nnx.scan hands its weights back as outputs. Taking the originals spares their copy.
    outs = zip([*carry.full(interpreter.keep(last)), *ys], compat.passed_through(eqn), strict=True)
    return [x if source is None else args[source] for x, source in outs]


def while_loop(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    cond, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    middle = eqn.params["cond_nconsts"]
    end = middle + eqn.params["body_nconsts"]
    shape = compat.test_shape(eqn)
    carry = _Carry(interpreter, eqn, body, end - middle, args[end:])
    if not shape:  # Scales need not have the axes that step_some selects along.
        carry.settle(lambda quiet, carried, _: quiet.run(body, args[middle:end] + carried))
    test = lambda moving: interpreter.run(cond, [*args[:middle], *carry.full(moving)])[0]
    step = lambda moving: carry.moving(interpreter.run(body, args[middle:end] + carry.full(moving)))

    # When vmap has batched the test, the loop goes on while any holds, and freezes the rest.
    def step_some(moving: Values) -> Values:
        go = test(moving)
        spread = lambda x: lax.broadcast_in_dim(go, jnp.shape(x), tuple(range(len(shape))))
        return jax.tree.map(
            lambda new, old: lax.select(spread(new), new, old), step(moving), moving
        )

    last = lax.while_loop(
        lambda state: jnp.any(interpreter.threaded(test)(*state)[1]),
        lambda state: interpreter.threaded(step_some if shape else step)(*state),
        (interpreter.tally, carry.moving(args[end:])),
    )
    return carry.full(interpreter.keep(last))
