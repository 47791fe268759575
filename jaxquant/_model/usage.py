"""Learns from a jaxpr how a model uses each of its arrays."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from jax.extend import core

from jaxquant._array import checks
from jaxquant._lift import compat, rules
from jaxquant._ops import layout

Axes = frozenset[int]
# Stands in for a primitive, where a loop loses track of a leaf.
CARRY = "a loop's carry"


@dataclasses.dataclass(frozen=True)
class Usage:
    """One use of an array as a weight."""

    leaf: int
    # A "row" is one vector at a computed index, which may be a lookup or a stacked bias.
    kind: Literal["dot", "conv", "lookup", "row"]
    # The leaf's axes that are summed over; for a lookup, those of one entry.
    contracted: Axes
    # The leaf's axes that were indexed away first, as scan does with its layers.
    stacked: Axes
    # The leaf's axes along which a factor can be moved onto the input.
    channels: Axes
    # Whether it came through a collective, a barrier or a loop's carry.
    relayed: bool


@dataclasses.dataclass
class Survey:
    """Leaves are numbered as the jaxpr's inputs are, and the constants found come after them."""

    usages: list[Usage] = dataclasses.field(default_factory=list)
    shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    # The last primitive that takes each leaf, or a rearrangement of it.
    reached: dict[int, str] = dataclasses.field(default_factory=dict)
    # Leaves that get to a dot or a convolution only through arithmetic, and its primitive.
    computed: dict[int, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class _View:
    """A rearrangement of a leaf: for each of its axes, the leaf's axes that it comes from."""

    leaf: int
    axes: tuple[Axes, ...]
    stacked: Axes = frozenset()
    # The first primitive on the way that was not a rearrangement. After one, there are no axes.
    through: str | None = None
    # Whether it was concatenated, and so shares its input with other leaves.
    joined: bool = False
    relayed: bool = False

    def of(self, axes: Iterable[int]) -> Axes:
        return frozenset().union(*(self.axes[axis] for axis in axes))

    def arranged(self, groups: Iterable[Iterable[int]], dropped: Iterable[int] = ()) -> "_View":
        if self.through is not None:
            return self
        axes = tuple(map(self.of, groups))
        return dataclasses.replace(self, axes=axes, stacked=self.stacked | self.of(dropped))

    def without(self, dropped: Sequence[int]) -> "_View":
        return self.arranged([[a] for a in range(len(self.axes)) if a not in dropped], dropped)


# The views that a variable holds, or None when it depends on the model's input.
_Value = list[_View] | None

_SAME_AXES = {
    *("convert_element_type", "copy", "dynamic_slice", "name", "ppermute", "pvary", "rev"),
    *("reshard", "sharding_constraint", "slice", "split", "stop_gradient"),
}
_RELAYS = {"all_gather", "all_gather_invariant", "optimization_barrier", "ppermute"}


def survey(jaxpr: Any, leaf_count: int) -> Survey:
    """Follows the first `leaf_count` inputs of `jaxpr`, and its constants."""
    walker = _Walker(leaf_count, Survey())
    variables = compat.opened(jaxpr)[0].invars
    inputs = [walker.new_leaf(var.aval) for var in variables[:leaf_count]]
    walker.walk(jaxpr, [*inputs, *[None] * (len(variables) - leaf_count)])
    return walker.survey


@dataclasses.dataclass(frozen=True)
class _Walker:
    leaf_count: int
    survey: Survey

    def new_leaf(self, aval: Any) -> _Value:
        shape = getattr(aval, "shape", ())
        self.survey.shapes.append(shape)
        if not checks.is_float(getattr(aval, "dtype", None)):
            return []
        axes = tuple(frozenset([axis]) for axis in range(len(shape)))
        return [_View(len(self.survey.shapes) - 1, axes)]

    def walk(self, jaxpr: Any, args: Sequence[_Value]) -> list[_Value]:
        jaxpr, _ = compat.opened(jaxpr)
        env = {var: self.new_leaf(var.aval) for var in jaxpr.constvars}
        env.update(zip(jaxpr.invars, args, strict=True))

        def read(atom: Any) -> _Value:
            if not isinstance(atom, core.Literal):
                return env[atom]
            return self.new_leaf(atom.aval) if getattr(atom.aval, "shape", ()) else []

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            outs = self._nested(eqn, operands)
            if outs is None:
                self._reach(operands, eqn.primitive.name)
                outs = self._primitive(eqn, operands)
            env.update(zip(eqn.outvars, outs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _reach(self, values: Sequence[_Value], name: str) -> None:
        for view in (view for views in values for view in views or ()):
            self.survey.reached[view.leaf] = view.through or name

    def _loop(
        self, body: Any, consts: list[_Value], init: list[_Value], xs: list[_Value], batched: bool
    ) -> Any:
        """Walks a loop's body, and returns the carry without what the loop changes."""
        sources = compat.forwarded(body)
        moving = {i for i in range(len(init)) if sources[i] != len(consts) + i}
        changed = {i for i in moving if batched or not self._layouts(init[i])}
        # A weight stays one if each step puts a part of it that is laid out alike in its place.
        while True:
            carry = [
                None if i in changed else _relayed(value) if i in moving else value
                for i, value in enumerate(init)
            ]
            if changed == moving:
                break
            trial = _Walker(self.leaf_count, Survey(shapes=list(self.survey.shapes)))
            outs = trial.walk(body, [*consts, *carry, *xs])
            lost = {i for i in moving - changed if self._layouts(outs[i]) != self._layouts(init[i])}
            if not lost:
                break
            changed |= lost
        outs = self.walk(body, [*consts, *carry, *xs])
        self._reach([values[i] for values in (init, outs) for i in changed], CARRY)
        return carry

    def _layouts(self, value: _Value) -> set[tuple[int, tuple[Axes, ...]]]:
        """The leaves in a value, and their axes; nothing unless it just rearranges parameters."""
        if any(view.through or view.leaf >= self.leaf_count for view in value or ()):
            return set()
        return {(view.leaf, view.axes) for view in value or ()}

    def _nested(self, eqn: Any, args: list[_Value]) -> list[_Value] | None:
        """Mirrors control_flow.py and loops.py: a view goes wherever a QArray would."""
        name, params = eqn.primitive.name, eqn.params
        if name in (*compat.CALLS, "remat2"):
            return self.walk(compat.called_jaxpr(eqn), args)
        if name in (*compat.CUSTOM_CALLS, "shard_map"):
            return [_through(out, name) for out in self.walk(compat.called_jaxpr(eqn), args)]
        if name == "cond":
            outs = [self.walk(branch, args[1:]) for branch in params["branches"]]
            return [_through(_joined(values), name) for values in zip(*outs, strict=True)]
        if name == "scan":
            first, count = compat.scan_counts(eqn)
            xs = [x and [view.without([0]) for view in x] for x in args[first + count :]]
            init = args[first : first + count]
            carry = self._loop(params["jaxpr"], args[:first], init, xs, batched=False)
            stacked = compat.passed_through(eqn)[count:]
            return carry + [None if i is None else args[i] for i in stacked]
        if name == "while":
            middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            batched = bool(compat.test_shape(eqn))
            carry = self._loop(params["body_jaxpr"], args[middle:end], args[end:], [], batched)
            self.walk(params["cond_jaxpr"], args[:middle] + carry)
            return carry
        return None

    def _primitive(self, eqn: Any, args: list[_Value]) -> list[_Value]:
        name, params = eqn.primitive.name, eqn.params
        args = list(map(_relayed, args)) if name in _RELAYS else args
        if name in ("device_put", "optimization_barrier"):
            return args
        if name == "dot_general":
            for views, axes in zip(args, params["dimension_numbers"][0], strict=True):
                self._use(views, "dot", axes)
        elif name == "conv_general_dilated":
            self._use(args[1], "conv", params["dimension_numbers"].rhs_spec[1:])
        elif name in ("gather", "dynamic_slice") and rules.is_lookup(params["slice_sizes"]):
            entry = [axis for axis, size in enumerate(params["slice_sizes"]) if size not in (0, 1)]
            self._use(args[0], "lookup" if name == "gather" else "row", entry)
        value = _joined(args if name == "concatenate" else args[:1])
        moved = [_moved(view, eqn) for view in value or ()]
        if not value or None in moved:
            return [_through(_joined(args), name)] * len(eqn.outvars)
        return [[view for view in moved if view]] * len(eqn.outvars)

    def _use(self, views: _Value, kind: Any, axes: Sequence[int]) -> None:
        for view in views or ():
            if view.through is not None:
                if kind in ("dot", "conv"):
                    self.survey.computed.setdefault(view.leaf, view.through)
                continue
            contracted, free = view.of(axes), view.of(set(range(len(view.axes))) - set(axes))
            rank = len(self.survey.shapes[view.leaf]) - len(view.stacked)
            # Vectors are biases and gains, unless they were reshaped into a matrix.
            if axes and len(axes) < len(view.axes) and (rank >= 2 or (contracted and free)):
                channels = view.of(() if view.joined else axes[:1] if kind == "conv" else axes)
                self.survey.usages.append(
                    Usage(view.leaf, kind, contracted, view.stacked, channels, view.relayed)
                )


def _joined(values: Sequence[_Value]) -> _Value:
    if any(value is None for value in values):
        return None
    return list(dict.fromkeys(view for value in values for view in value or ()))


def _relayed(value: _Value) -> _Value:
    return value and [dataclasses.replace(view, relayed=True) for view in value]


def _through(value: _Value, name: str) -> _Value:
    return value and [_View(view.leaf, (), through=view.through or name) for view in value]


def _moved(view: _View, eqn: Any) -> _View | None:
    """The view after an equation, or None if that is not a rearrangement."""
    name, params, out = eqn.primitive.name, eqn.params, eqn.outvars[0].aval if eqn.outvars else None
    if view.through is not None or out is None or not checks.is_float(getattr(out, "dtype", None)):
        return None
    if name == "concatenate":
        return dataclasses.replace(view, joined=True)
    if name in _SAME_AXES:
        return view
    if name == "transpose":
        return view.arranged([axis] for axis in params["permutation"])
    if name in ("squeeze", "unstack"):
        return view.without(params["dimensions"] if name == "squeeze" else [params["axis"]])
    if name in ("all_gather", "all_gather_invariant"):
        new = None if params["tiled"] else params["all_gather_dimension"]
        sources = {to: [axis] for axis, to in enumerate(a for a in range(out.ndim) if a != new)}
    elif name == "broadcast_in_dim":
        sources = {to: [axis] for axis, to in enumerate(params["broadcast_dimensions"])}
    elif name == "reshape":
        order = params["dimensions"] or range(len(view.axes))
        shape = tuple(eqn.invars[0].aval.shape[axis] for axis in order)
        runs = layout.factors(shape, out.shape) if out.size else []
        sources = {to: [order[axis] for axis in old] for old, new in runs for to in new}
    elif name == "gather" and not rules.is_lookup(params["slice_sizes"]):
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        view = view.without(dropped)
        sources = {to: [axis] for axis, to in enumerate(numbers.offset_dims)}
    else:
        return None
    return view.arranged(sources.get(axis, []) for axis in range(out.ndim))
