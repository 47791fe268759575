"""Quantizes pretrained ResNet-18, and checks it against its float outputs on two photographs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_sample_images

import jaxquant as jq
from pretrained import load_weights

Params = dict[str, Any]


def conv_norm(conv: Params, norm: Params, x: jax.Array, stride: int = 1) -> jax.Array:
    pad = conv["weight"].shape[-1] // 2
    layout = ("NHWC", "OIHW", "NHWC")
    x = jax.lax.conv_general_dilated(
        x, conv["weight"], (stride, stride), [(pad, pad)] * 2, dimension_numbers=layout
    )
    gain = norm["weight"] * jax.lax.rsqrt(norm["running_var"] + 1e-5)
    return (
        x * gain[None, None, None] + (norm["bias"] - norm["running_mean"] * gain)[None, None, None]
    )


def forward(params: Params, x: jax.Array) -> jax.Array:
    x = jax.nn.relu(conv_norm(params["conv1"], params["bn1"], x, 2))
    edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for p in (params[f"layer{stage}"][block] for stage in "1234" for block in "01"):
        down = p.get("downsample")
        y = jax.nn.relu(conv_norm(p["conv1"], p["bn1"], x, 2 if down else 1))
        skip = conv_norm(down["0"], down["1"], x, 2) if down else x
        x = jax.nn.relu(conv_norm(p["conv2"], p["bn2"], y) + skip)
    return x.mean((1, 2)) @ params["fc"]["weight"].T + params["fc"]["bias"][None]


def crops(tops: Any = (0, 100, 200), lefts: Any = (0, 138, 276, 414)) -> np.ndarray:
    """24 normalized crops of the two photographs that ship with scikit-learn."""
    corners = [(top, left) for top in tops for left in lefts]
    photos = load_sample_images().images
    pixels = np.stack([p[t : t + 224, left : left + 224] for p in photos for t, left in corners])
    return ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)


def calibration_crops() -> np.ndarray:
    """12 other crops of the same photographs, mirrored."""
    return crops((50, 150), (69, 207, 345))[:, :, ::-1]


def agreement(expected: jax.Array, logits: jax.Array) -> tuple[float, int]:
    """The logits' signal-to-noise ratio in dB, and how many labels agree."""
    snr = 10 * np.log10(np.var(expected) / np.mean((logits - expected) ** 2))
    return float(snr), int((logits.argmax(1) == expected.argmax(1)).sum())


def compare(params: Params, x: np.ndarray, recipe: str) -> tuple[float, float, int]:
    """The size over float's, and the agreement."""
    qparams = jq.quantize_params(forward, params, x, recipe=recipe)
    run = jax.jit(jq.lift(forward, strict=True))
    expected, logits = (np.asarray(run(weights, x)) for weights in (params, qparams))
    size = lambda tree: sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
    return size(qparams) / size(params), *agreement(expected, logits)


def main() -> None:
    params, x = load_weights("timm/resnet18.a1_in1k"), crops()
    for recipe in ("w8", "w8a8"):
        size, snr, agree = compare(params, x, recipe)
        print(f"{recipe:5} size {size:.1%}, logits at {snr:.1f} dB, {agree}/{len(x)} labels kept")


if __name__ == "__main__":
    main()
