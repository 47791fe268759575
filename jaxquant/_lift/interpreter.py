"""Evaluates a jaxpr that was traced on floats, with QArrays for some of its variables."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.extend.core import JaxprEqn, Literal

from jaxquant._array import meshes, taps
from jaxquant._array.checks import is_float
from jaxquant._array.extras import has_marks
from jaxquant._array.qarray import QArray, carrying_taps, dequantize, packed, rebuild, unpacked
from jaxquant._array.symbolic import are_known
from jaxquant._lift import compat, control_flow, rules
from jaxquant._lift.observer import Observer
from jaxquant._lift.values import Named, unnamed
from jaxquant._ops import placement


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of one QArray."""

    name: str
    primitive: str
    quantized: bool
    reason: str
    location: str


@dataclasses.dataclass(frozen=True)
class Interpreter:
    strict: bool = False
    # Whether a lookup gives a QArray, as indexing one does, and not floats.
    quantized_lookups: bool = False
    log: list[Use] | None = None
    observer: Observer | None = None

    @property
    def tally(self) -> Any:
        return None if self.observer is None else self.observer.tally

    def keep(self, result: tuple[Any, Any]) -> Any:
        """Takes the tally back from a `threaded` function's result, and returns the rest."""
        if self.observer is not None:
            self.observer.tally = result[0]
        return result[1]

    def threaded(self, fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
        """`fn`, taking and returning the tally first, so that control flow can carry it."""

        def run(tally: Any, *args: Any) -> tuple[Any, Any]:
            outside = self.tally
            self.keep((tally, None))
            out = fn(*args)
            return self.keep((outside, (self.tally, out)))

        return run

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        """Takes and returns arrays and Named QArrays."""
        jaxpr, consts = compat.opened(jaxpr)
        env = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
        read = lambda atom: atom.val if isinstance(atom, Literal) else env[atom]
        last_use = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.invars}
        last_use.update({id(atom): None for atom in jaxpr.outvars})
        indices = _Indices()
        for eqn in jaxpr.eqns:
            values = [read(atom) for atom in eqn.invars]
            step = functools.partial(self._step, eqn, values, indices.as_given(eqn, values))
            env.update(zip(eqn.outvars, compat.in_context(eqn, step), strict=True))
            # Run eagerly, a model would otherwise keep every activation until it returns.
            for atom in eqn.invars:
                if last_use[id(atom)] is eqn and not isinstance(atom, Literal):
                    env.pop(atom, None)
        return [read(atom) for atom in jaxpr.outvars]

    def run_compiled(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        """As `run` under `jit`. Traced codes are inlined, so that transpositions fold away."""
        codes = [arg.q.values for arg in args if isinstance(arg, Named)]
        if self.log is not None or self.observer is not None or taps.is_traced(codes):
            return self.run(jaxpr, args)
        return _run_jitted(self, jaxpr, rules.registry_version(), carrying_taps(list(args)))

    def dequantized(self, value: Any, eqn: JaxprEqn, reason: str) -> Any:
        """`value` as a float array, which is reported, and refused in strict mode."""
        if not isinstance(value, Named):
            return value
        if self.strict:
            raise TypeError(
                f"lift(strict=True) would have to dequantize {value.name!r} for "
                f"{eqn.primitive.name} at {compat.location(eqn)}: {reason}. Keep that array "
                "float, add a rule with jq.register_rule, or drop strict=True."
            )
        self._record(value, eqn, False, reason)
        return value.q.dequantize()

    def as_floats(
        self, values: Sequence[Any], variables: Sequence[Any], eqn: JaxprEqn, reason: str
    ) -> list[Any]:
        """Each value `dequantized`, in the type of the variable that it stands for."""
        typed = lambda x, var: meshes.typed_as(self.dequantized(x, eqn, reason), var.aval)
        pairs = zip(values, variables, strict=True)
        return [typed(x, var) if isinstance(x, Named) else x for x, var in pairs]

    def _record(self, value: Named, eqn: JaxprEqn, quantized: bool, reason: str) -> None:
        if self.log is not None:
            use = Use(value.name, eqn.primitive.name, quantized, reason, compat.location(eqn))
            self.log.append(use)

    def _step(self, eqn: JaxprEqn, args: list[Any], as_given: list[Any]) -> list[Any]:
        named = [arg for arg in args if isinstance(arg, Named)]
        if not named:
            return compat.bind(eqn, args)
        primitive, recurse = eqn.primitive, control_flow.RULES.get(eqn.primitive.name)
        operands = list(map(unnamed, args))
        if self.observer is not None and primitive.name in ("dot_general", "conv_general_dilated"):
            for side, weight in enumerate(operands):
                if isinstance(weight, QArray) and has_marks(weight._extras):
                    x = jax.lax.stop_gradient(dequantize(operands[1 - side]))
                    self.observer.fold_in(weight, x, eqn, side)
        candidates = rules.rules_for(primitive, operands)
        if self.quantized_lookups and primitive.name == "gather":
            candidates = [rules.gather_codes]
        for rule in candidates:
            registered = rules.is_registered(primitive, rule)
            out = _applied(rule, eqn, operands if registered else list(map(unnamed, as_given)))
            if out is not NotImplemented:
                for arg in named:
                    self._record(arg, eqn, True, "quantized rule")
                name = "+".join(dict.fromkeys(arg.name for arg in named))
                outs = _checked(eqn, rule, out if primitive.multiple_results else [out])
                if registered:
                    outs = _with_float_derivative(eqn, operands, outs)
                return [Named(x, name) if isinstance(x, QArray) else x for x in outs]
        if recurse is not None:
            return recurse(self, eqn, args)
        reason = _why_declined(eqn) if candidates else "it has no rule"
        return compat.bind(eqn, self.as_floats(args, eqn.invars, eqn, reason))


class _Indices(dict[int, Any]):
    """Indices as they were before `shard_map` typed them as varying, to match the array.

    Otherwise a scale that the devices share would seem to differ between them once it is indexed.
    """

    def as_given(self, eqn: JaxprEqn, values: list[Any]) -> list[Any]:
        if eqn.primitive.name == "pvary" and not is_float(cast(Any, eqn.outvars[0].aval).dtype):
            self[id(eqn.outvars[0])] = values[0]
        if eqn.primitive.name not in ("dynamic_slice", "gather"):
            return values
        return [self.get(id(atom), x) for atom, x in zip(eqn.invars, values, strict=True)]


def _why_declined(eqn: JaxprEqn) -> str:
    types: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    shapes = [aval.shape for aval in types if not are_known(*getattr(aval, "shape", ()))]
    where = f" with the symbolic shape {shapes[-1]}" if shapes else ""
    if eqn.primitive.name in rules.LIMITS and not shapes:
        return rules.LIMITS[eqn.primitive.name]
    return f"its rule cannot keep these scales or dtypes{where}"


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_jitted(interpreter: Interpreter, jaxpr: Any, version: int, args: list[Any]) -> list[Any]:
    return interpreter.run(jaxpr, args)


def _applied(rule: Any, eqn: JaxprEqn, operands: list[Any]) -> Any:
    """Rules know nothing of explicit sharding, so under it XLA is left to place their arrays."""
    sharding = compat.explicit_sharding(eqn)
    if sharding is None or eqn.primitive.name in ("device_put", "pvary", "reshard"):
        return rule(*operands, **eqn.params)

    def run(tree: Any) -> Any:
        out = rule(*unpacked(tree), **eqn.params)
        if out is NotImplemented:
            return None
        return carrying_taps(_checked(eqn, rule, out if eqn.primitive.multiple_results else [out]))

    def specs(outs: Any) -> Any:
        types: list[Any] = [var.aval for var in eqn.outvars]
        wanted = [sharding.update(spec=aval.sharding.spec) for aval in types]
        return outs and type(outs)(map(placement.shardings_like, outs, wanted))

    outs = meshes.in_auto_mode(run, packed(operands), sharding.mesh, specs)
    return NotImplemented if outs is None else outs if eqn.primitive.multiple_results else outs[0]


def _with_float_derivative(eqn: JaxprEqn, operands: list[Any], outs: list[Any]) -> list[Any]:
    """Reconnects taps around a user's rule, which may have read the codes and so bypassed them."""
    if not any(isinstance(x, QArray) and taps.is_traced(x._tap) for x in operands):
        return outs

    def reconnected(out: Any, floats: jax.Array) -> Any:
        if isinstance(out, QArray):
            return rebuild(out.with_grad(False), tap=floats, requires_grad=True)
        return taps.substitute_value(floats, out) if is_float(out.dtype) else out

    return list(map(reconnected, outs, compat.bind(eqn, dequantize(operands))))


def _checked(eqn: JaxprEqn, rule: Any, outs: Any) -> Any:
    kind = lambda x: (getattr(x, "shape", None), getattr(x, "dtype", type(x).__name__))
    got = list(map(kind, outs)) if isinstance(outs, list | tuple) else kind(outs)
    expected = [kind(var.aval) for var in eqn.outvars]
    if got != expected:
        raise TypeError(
            f"The rule {getattr(rule, '__name__', rule)} for {eqn.primitive.name} returned shapes "
            f"and dtypes {got}, but the primitive gives {expected}. Return those, or "
            "NotImplemented to dequantize."
        )
    return outs
