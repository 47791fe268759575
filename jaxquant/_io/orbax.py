"""Restores an Orbax checkpoint whose weights were calibrated, into a template that was not."""

import contextlib
import pathlib
from collections.abc import Iterable
from typing import Any

import jax

from jaxquant._array.extras import CHANNEL
from jaxquant._array.qarray import QArray, is_qarray, rebuild
from jaxquant._io import trees
from jaxquant._lift.values import path_name, quoted
from jaxquant._model.caller import warn
from jaxquant._model.reporting import ONCE_FLOAT, listed
from jaxquant._ops.placement import shardings_like

_OLD_KEYS = ("values", "scale", "zero_point", "_tap", "_extras")


def restore(folder: pathlib.Path, like: Any) -> Any:
    """Data decides which weights get channel scales or stay float, so here the checkpoint does."""
    source = _item(folder).resolve()
    if like is None:
        raise ValueError(
            "an Orbax checkpoint needs like=. Make one by quantizing the abstract model with the "
            "same recipe."
        )
    try:
        import orbax.checkpoint as ocp  # type: ignore[import-untyped]
        from etils import epath  # type: ignore[import-untyped]
    except ImportError as error:
        raise ImportError("This needs Orbax. Run: pip install orbax-checkpoint") from error

    floats: list[str] = []

    def template(path: Any, x: Any) -> Any:
        if not is_qarray(x):
            return x
        node = _at(saved, map(trees.plain_key, path))
        if x._meta.is_weight and hasattr(node, "shape"):
            if (node.shape, node.dtype) != (x.shape, x.dtype):
                raise ValueError(
                    f"{path_name(path)} is {node.dtype}{list(node.shape)}, but the template's is "
                    f"{x.dtype}{list(x.shape)}. Make the template from the model that was saved."
                )
            floats.append(quoted(path_name(path)))
            sharding = getattr(x.values, "sharding", None)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
        if (scale := _at(node, ["scale"])) is not None and scale.shape != x.scale.shape:
            raise ValueError(
                f"{path_name(path)} has scales of shape {scale.shape}, but the template's "
                f"{x.scheme} has {x.scale.shape}. Quantize the template with the same recipe, or "
                "give this weight a Rule with the scheme that it was saved in."
            )
        q = _with_channel_scales(x, _at(node, ["_extras", CHANNEL]))
        if not (isinstance(node, dict) and "_tap" in node):
            return q
        # Release 0.2 left the scheme out of the keys, so the template's is taken on trust.
        leaves = q.values, q.scale, q.zero_point, q._tap, q._extras or None
        return dict(zip(_OLD_KEYS, leaves, strict=True))

    def finished(x: Any, restored: Any) -> Any:
        if not (is_qarray(x) and isinstance(restored, dict)):
            return restored
        values, scale, zero_point, tap, extras = (restored[key] for key in _OLD_KEYS)
        return QArray(values, scale, zero_point, x._meta, tap, _extras=extras or {})

    # Orbax saves an NNX module's state, and not the module.
    plain = jax.tree.map(
        lambda x: trees.children(x)[0] if trees.is_module(x) else x, like, is_leaf=_is_whole
    )
    with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        saved = handler.metadata(epath.Path(source)).tree
        wanted = jax.tree.map(_placed, jax.tree.map_with_path(template, plain, is_leaf=is_qarray))
        try:
            restored = handler.restore(epath.Path(source), args=ocp.args.StandardRestore(wanted))
        except ValueError as error:
            raise ValueError(
                "it does not fit the template, which must be quantized with the same recipe. "
                f"{ONCE_FLOAT} Orbax says: {str(error).partition('If this mismatch is')[0]}"
            ) from None
    if floats:
        warn(
            f"The checkpoint holds these weights as floats, so they come back as floats: "
            f"{listed(floats)}. Match them with Rule(pattern, None) in the template's recipe."
        )
    restored = jax.tree.map(finished, plain, restored, is_leaf=is_qarray)
    return jax.tree.map(_rebuilt, like, restored, is_leaf=_is_whole)


def _is_whole(x: Any) -> bool:
    return is_qarray(x) or trees.is_module(x)


def _rebuilt(like: Any, restored: Any) -> Any:
    if not trees.is_module(like):
        return restored
    items, build = trees.children(like)
    return build([restored[key] for key in items])


def _item(folder: pathlib.Path) -> pathlib.Path:
    """A CheckpointManager, and Orbax's v1 API, keep each item in a folder of its own."""
    if (folder / "_METADATA").is_file():
        return folder
    items = sorted(path.parent for path in folder.glob("*/_METADATA"))
    if len(items) == 1 and (folder / "_CHECKPOINT_METADATA").is_file():
        return items[0]
    choices = f" There are {', '.join(item.name for item in items)}." if items else ""
    raise ValueError(
        "it is a folder, and not one Orbax checkpoint. Give a safetensors file, or the folder of "
        f"one step or item.{choices}"
    )


def _at(node: Any, keys: Iterable[Any]) -> Any:
    """A part of Orbax's description of a tree, or None."""
    for key in keys:
        items = dict(enumerate(node)) if isinstance(node, list | tuple) else node
        node = (
            {str(k): x for k, x in items.items()}.get(str(key)) if isinstance(items, dict) else None
        )
    return node


def _with_channel_scales(q: QArray, saved: Any) -> QArray:
    extras = {name: x for name, x in q._extras.items() if name != CHANNEL}
    if saved is None or len(saved.shape) != q.ndim + 1:
        return rebuild(q, extras=extras)
    channel = jax.ShapeDtypeStruct(saved.shape, saved.dtype)
    q = rebuild(q, extras=extras | {CHANNEL: channel})
    sharding = shardings_like(q, getattr(q.values, "sharding", None))._extras[CHANNEL]
    return rebuild(q, extras=extras | {CHANNEL: channel.update(sharding=sharding)})


def _placed(x: Any) -> Any:
    """Without a sharding, Orbax would look for the devices that saved it."""
    if not isinstance(x, jax.ShapeDtypeStruct) or x.sharding is not None:
        return x
    return x.update(sharding=jax.sharding.make_single_device_sharding(jax.local_devices()[0]))
