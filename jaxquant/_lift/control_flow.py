"""Rules for the primitives that hold jaxprs: each is rebuilt around the interpreter."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jaxquant._array import meshes
from jaxquant._array.qarray import carrying_taps, dequantize
from jaxquant._lift import compat, loops
from jaxquant._lift.values import Named, Values, set_aside, unnamed
from jaxquant._ops import collectives, placement
from jaxquant._ops.derivative import with_derivative

if TYPE_CHECKING:
    from jaxquant._lift.interpreter import Interpreter


def _call(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    args = _constrained(args, eqn.params.get("in_shardings"))
    outs = interpreter.run_compiled(compat.called_jaxpr(eqn), args)
    return _constrained(outs, eqn.params.get("out_shardings"))


def _constrained(values: Values, shardings: Sequence[Any] | None) -> Values:
    def constrain(x: Any, sharding: Any) -> Any:
        if not isinstance(sharding, jax.sharding.Sharding):
            return x
        if isinstance(x, Named):
            return Named(placement.place(x.q, sharding, lax.with_sharding_constraint), x.name)
        return lax.with_sharding_constraint(x, sharding)

    return list(map(constrain, values, shardings)) if shardings else values


def _checkpoint(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    floats, merge = set_aside(args, [isinstance(arg, Named) for arg in args])
    body = lambda floats: carrying_taps(interpreter.run(eqn.params["jaxpr"], merge(floats)))
    policy, prevent_cse = eqn.params["policy"], bool(np.any(eqn.params["prevent_cse"]))
    run = jax.checkpoint(interpreter.threaded(body), policy=policy, prevent_cse=prevent_cse)
    return interpreter.keep(run(interpreter.tally, floats))


def _cond(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    # A leaf that devices share has its gradient summed where it starts to vary. Inside a branch,
    # that sum would wait for devices that took another.
    axes = meshes.varying_axes(args[0])
    args = [
        Named(collectives.varying(x.q, axes & meshes.varying_axes(x.q.values)), x.name)
        if isinstance(x, Named)
        else x
        for x in args
    ]

    def branch(jaxpr: Any) -> Values:
        outs = interpreter.run(jaxpr, args[1:])
        return interpreter.as_floats(outs, eqn.outvars, eqn, "a branch returns it")

    run = functools.partial(interpreter.threaded(branch), interpreter.tally)
    branches = [functools.partial(run, jaxpr) for jaxpr in eqn.params["branches"]]
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return interpreter.keep(lax.switch(args[0], branches))
    pairs = zip(platforms, branches, strict=True)
    by_platform = {p: fn for names, fn in pairs for p in names or ["default"]}
    return interpreter.keep(lax.platform_dependent(**by_platform))


def _custom_derivative(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    """The value comes from quantized rules, and the derivative from the user's own, on floats."""

    def call(*operands: Any) -> Values:
        pairs = zip(operands, args, strict=True)
        named = [Named(x, arg.name) if isinstance(arg, Named) else x for x, arg in pairs]
        outs = interpreter.run(compat.called_jaxpr(eqn), named)
        return interpreter.as_floats(outs, eqn.outvars, eqn, "a custom derivative returns it")

    def tangent(out: Any, operands: Values, tangents: Values) -> tuple[Any, Values]:
        floats, merge = set_aside(dequantize(operands[1:]), [t is None for t in tangents[1:]])
        original = lambda floats: compat.bind(eqn, merge(floats))
        return jax.custom_derivatives.zero_from_primal(out[0]), jax.jvp(
            original, (floats,), (tangents[1:],)
        )[1]

    operands = [interpreter.tally, *map(unnamed, args)]
    return interpreter.keep(with_derivative(interpreter.threaded(call), tangent, operands))


def _shard_map(interpreter: Interpreter, eqn: JaxprEqn, args: Values) -> Values:
    mesh, manual = eqn.params["mesh"], eqn.params["newly_manual_axes"]
    observer = interpreter.observer if interpreter.observer and interpreter.observer.pool else None

    def with_specs(x: Any, spec: Any) -> tuple[Any, Any]:
        if not isinstance(x, Named):
            return x, spec
        sharding = NamedSharding(mesh, spec)
        q = placement.regrouped(x.q, sharding)
        if not placement.cuts_cleanly(q, sharding):
            reason = f"{spec} cuts the groups or bytes of its shape {q.shape}; split another axis"
            return interpreter.dequantized(x, eqn, reason), spec
        if meshes.explicit_sharding(q.values) is not None:
            q = placement.place(q, sharding, jax.reshard)
        own = placement.shardings_like(q, sharding)
        return Named(q, x.name), Named(jax.tree.map(lambda leaf: leaf.spec, own), x.name)

    def body(*args: Any) -> tuple[Any, tuple[Any, ...]]:
        inner = dataclasses.replace(interpreter, observer=observer and observer.on_each_device())
        outs = inner.run(eqn.params["jaxpr"], args)
        floats = tuple(inner.dequantized(x, eqn, "shard_map returns it") for x in outs)
        return jax.tree.map(lambda x: x[None], inner.tally), floats

    operands, specs = zip(
        *map(with_specs, carrying_taps(args), eqn.params["in_specs"]), strict=True
    )
    by_device = jax.P(tuple(name for name in mesh.axis_names if name in manual))
    mapped = jax.shard_map(
        body,
        mesh=mesh,
        in_specs=specs,
        out_specs=(by_device, eqn.params["out_specs"]),
        axis_names=manual,
        check_vma=eqn.params["check_vma"],
    )
    tallies, outs = jax.jit(mapped)(*operands)
    if observer is not None:
        observer.pool_in(tallies)
    return list(outs)


RULES: dict[str, Callable[[Interpreter, JaxprEqn, Values], Values]] = {
    **dict.fromkeys(compat.CALLS, _call),
    **dict.fromkeys(compat.CUSTOM_CALLS, _custom_derivative),
    "remat2": _checkpoint,
    "scan": loops.scan,
    "while": loops.while_loop,
    "cond": _cond,
    "shard_map": _shard_map,
}
