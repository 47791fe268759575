"""Two CPU devices, and what a program passes between them."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])


def on(mesh, specs):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def gathered_elements(compiled):
    shapes = re.findall(r"= \(?\w+\[([\d,]*)\].* all-(?:gather|to-all)", compiled.as_text())
    return max((np.prod([int(n) for n in s.split(",") if n]) for s in shapes), default=0)
