"""ResNet-18's time under the 8-bit presets, beside float32."""

import functools
import pathlib
import sys

import jax

import jaxquant as jq
from measuring import machine, median_seconds

sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
import resnet18
from pretrained import load_weights


def main() -> None:
    params, images = load_weights("timm/resnet18.a1_in1k"), jax.numpy.asarray(resnet18.crops())
    models = {"float32": params}
    for preset in ("w8", "w8a8"):
        models[preset] = jq.quantize_params(resnet18.forward, params, images, recipe=preset)
    forward = jax.jit(jq.lift(resnet18.forward))
    print(
        f"{machine()}\nMilliseconds (time over float32's)\n\nimages"
        + "".join(f"{k:>16}" for k in models)
    )
    for count in (1, 8):
        runs = {k: functools.partial(forward, model, images[:count]) for k, model in models.items()}
        seconds = median_seconds(runs, 50)
        cells = [f"{1e3 * s:.1f} ({s / seconds['float32']:.2f}x)" for s in seconds.values()]
        print(f"{count:6}" + "".join(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    main()
