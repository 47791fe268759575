"""Tells from a jaxpr which outputs could be logits."""

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from jaxquant._lift import compat


class _Kind(enum.IntEnum):
    FIXED = 0  # It depends on the parameters alone.
    SCORES = 1  # The product of the input with a weight, shifted or cut at most.
    OTHER = 2


_KEEP_SCORES = {
    *("add", "broadcast_in_dim", "convert_element_type", "copy", "div", "dynamic_slice", "gather"),
    *("mul", "name", "reshape", "select_n", "sharding_constraint", "slice", "squeeze", "sub"),
    *("stop_gradient", "tanh"),  # Some language models cap their logits with tanh.
}


def score_outputs(jaxpr: Any, parameter_count: int) -> list[bool]:
    """For each output, whether it comes straight from a linear layer, or from its log-softmax."""
    inputs = compat.opened(jaxpr)[0].invars
    kinds = [_Kind.FIXED if i < parameter_count else _Kind.OTHER for i in range(len(inputs))]
    return [kind == _Kind.SCORES for kind in _walk(jaxpr, kinds)]


def _walk(jaxpr: Any, args: Sequence[_Kind]) -> list[_Kind]:
    jaxpr, _ = compat.opened(jaxpr)
    env = dict(zip(jaxpr.invars, args, strict=True))
    read = lambda atom: (
        _Kind.FIXED if isinstance(atom, core.Literal) else env.get(atom, _Kind.FIXED)
    )
    for eqn in jaxpr.eqns:
        name, kinds = eqn.primitive.name, list(map(read, eqn.invars))
        if name in (*compat.CALLS, *compat.CUSTOM_CALLS, "remat2"):
            outs = _walk(compat.called_jaxpr(eqn), kinds)
        else:
            outs = [_result(eqn, kinds)] * len(eqn.outvars)
        env.update(zip(eqn.outvars, outs, strict=True))
    return list(map(read, jaxpr.outvars))


def _result(eqn: Any, kinds: list[_Kind]) -> _Kind:
    name = eqn.primitive.name
    live = [(kind, x.aval) for kind, x in zip(kinds, eqn.invars, strict=True) if kind]
    if not live:
        return _Kind.FIXED
    if name == "dot_general" and len(live) == 1:
        return _Kind.SCORES
    if name in ("gather", "dynamic_slice") or (
        name == "sub" and live[-1][1].shape[-1:] in ((), (1,))
    ):
        live = live[:1]  # The rest are indices, or a shift of each row.
    if name == "select_n":
        live = live[bool(kinds[0]) :]
    keeps = name in _KEEP_SCORES and [kind for kind, _ in live] == [_Kind.SCORES]
    return _Kind.SCORES if keeps else _Kind.OTHER
