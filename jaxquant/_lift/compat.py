"""Everything that depends on the version of JAX, or on how it lays out a jaxpr."""

import contextvars
import os
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxquant._array import meshes

# Primitives that run one jaxpr on all their operands.
CALLS = ("jit", "closed_call", "call", "eval_jaxpr")
CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
# The equations that are running, innermost first.
_RUNNING = contextvars.ContextVar[tuple[JaxprEqn, ...]]("running", default=())


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. JAX 0.10 wraps the two in a ClosedJaxpr; later ones do not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def called_jaxpr(eqn: JaxprEqn) -> Any:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carry))


def test_shape(eqn: JaxprEqn) -> tuple[int, ...]:
    """The shape of a while loop's test, which has axes once vmap has batched it."""
    return opened(eqn.params["cond_jaxpr"])[0].outvars[0].aval.shape


def forwarded(jaxpr: Any) -> list[int | None]:
    """For each output of a jaxpr, the input that it is, if it is one unchanged."""
    jaxpr, _ = opened(jaxpr)
    inputs = {id(var): index for index, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name not in (*CALLS, "remat2", "scan") or not any(id(v) in inputs for v in eqn.invars):
            continue
        for var, index in zip(eqn.outvars, passed_through(eqn), strict=True):
            if index is not None and id(eqn.invars[index]) in inputs:
                inputs[id(var)] = inputs[id(eqn.invars[index])]
    return [inputs.get(id(var)) for var in jaxpr.outvars]


def passed_through(eqn: JaxprEqn) -> list[int | None]:
    """For each result of a call or a scan, the operand that it is, if it is one unchanged."""
    sources = forwarded(called_jaxpr(eqn))
    if eqn.primitive.name != "scan":
        return sources
    # A carry must be itself, and a stacked output one of the scanned inputs.
    first, count = scan_counts(eqn)
    whole = lambda i, j: j == first + i if i < count else j >= first + count
    return [j if j is not None and whole(i, j) else None for i, j in enumerate(sources)]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Runs an equation as it was traced."""
    out = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(out) if eqn.primitive.multiple_results else [out]


def in_context(eqn: JaxprEqn, run: Callable[[], list[Any]]) -> list[Any]:
    """Calls `run` with the equation's source location, name scope and mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    outside = _RUNNING.set((eqn, *_RUNNING.get()))
    try:
        with (
            source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
            eqn.ctx.manager,
        ):
            return run()
    finally:
        _RUNNING.reset(outside)


def location(eqn: JaxprEqn) -> str:
    # Inside one of JAX's own jitted functions, only the call to it has a line of the user's.
    lines = (source_info_util.summarize(each.source_info) for each in (eqn, *_RUNNING.get()))
    where = next(filter(None, lines), "")
    # A function that is a bare `shard_map` has no line of the user's.
    is_ours = where.startswith(os.path.dirname(__file__) + os.sep)
    return "the function's entry" if is_ours or not where else where


def explicit_sharding(eqn: JaxprEqn) -> Any:
    """That of any operand or result that has one."""
    found = (meshes.explicit_sharding(var.aval) for var in (*eqn.invars, *eqn.outvars))
    return next(filter(None, found), None)
