"""What `compare` returns, and the ways to look at it."""

import dataclasses
import html
from typing import Any

from jaxquant._array.scheme import Scheme

_ERRORS = {"kl": "KL", "snr": "noise / signal", "custom": "metric"}
_PLOTTED_LAYERS = 25


@dataclasses.dataclass(frozen=True)
class LayerReport:
    name: str
    # A short description of the weight's format, and of its input's.
    scheme: str
    nbytes: int
    # The norm of the weight's error, over the weight's.
    weight_error: float
    # The share of the weights, and of the inputs if their range is static, that lie out of range.
    clipped: float
    inputs_clipped: float | None
    # The model's error with only this layer quantized.
    effect: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What quantization cost a model. `error` is by `metric`: "kl", "snr" or "custom"."""

    metric: str
    error: float
    snr_db: float | None
    kl: float | None
    top1_agreement: float | None
    nbytes: int
    float_nbytes: int
    batches: int
    # How many of the first batches each layer's effect is measured on.
    effect_batches: int
    layers: tuple[LayerReport, ...]  # Worst first.

    def to_dict(self) -> dict[str, Any]:
        """Every field as dicts, lists, strings and numbers."""
        return vars(self) | {"layers": [dict(vars(layer)) for layer in self.layers]}

    def __repr__(self) -> str:
        rows = self._rows()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        align = lambda i, cell: cell.ljust(widths[i]) if i < 2 else cell.rjust(widths[i])
        lines = ["  ".join(map(align, range(len(row)), row)) for row in rows]
        return "\n".join([*self._summary(), "", *lines, self._footnote()])

    def _repr_html_(self) -> str:
        def line(row: list[str], tag: str) -> str:
            sides = ["left" if i < 2 else "right" for i in range(len(row))]
            cell = lambda text, side: (
                f'<{tag} style="text-align:{side}">{html.escape(text)}</{tag}>'
            )
            return f"<tr>{''.join(map(cell, row, sides))}</tr>"

        head, *body = self._rows()
        return (
            f"<p>{'<br>'.join(map(html.escape, self._summary()))}</p>"
            f"<table><thead>{line(head, 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in body)}</tbody></table>"
            f"<p>{html.escape(self._footnote())}</p>"
        )

    def plot(self) -> Any:
        """A matplotlib figure of the worst layers: the effect of each, beside its size."""
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("plot needs matplotlib. Run: pip install matplotlib") from error
        layers = self.layers[:_PLOTTED_LAYERS]
        options: dict[str, Any] = {"sharey": True, "width_ratios": (3, 1), "layout": "constrained"}
        figure, (effects, sizes) = pyplot.subplots(
            1, 2, figsize=(10, 2 + len(layers) / 4), **options
        )
        unit, unit_name = _unit(max(layer.nbytes for layer in layers))
        for color, scheme in enumerate(dict.fromkeys(layer.scheme for layer in layers)):
            rows = [i for i, layer in enumerate(layers) if layer.scheme == scheme]
            effects.barh(rows, [layers[i].effect for i in rows], color=f"C{color}", label=scheme)
            sizes.barh(rows, [layers[i].nbytes / unit for i in rows], color=f"C{color}")
        effects.set_yticks(range(len(layers)), [layer.name for layer in layers], parse_math=False)
        effects.set_ylim(len(layers) - 0.4, -0.6)
        shown = f" (worst {len(layers)} of {len(self.layers)})" * (layers != self.layers)
        effects.set_xlabel(f"{_ERRORS[self.metric]} with only this layer quantized{shown}")
        sizes.set_xlabel(f"size, {unit_name}")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        figure.suptitle("\n".join(self._summary()), fontsize="medium")
        return figure

    def _summary(self) -> list[str]:
        figures = [f"metric {self.error:.4g}"] * (self.metric == "custom")
        if self.snr_db is not None:
            figures.append(f"SNR {self.snr_db:.1f} dB")
            figures += [f"noise / signal {self.error:.3g}"] * (self.metric == "snr")
        if self.kl is not None:
            logits = f"KL {self.kl:.3g}, top-1 agreement {self.top1_agreement:.1%}"
            figures = (
                [logits, *figures] if self.metric == "kl" else [*figures, f"as logits, {logits}"]
            )
        share = self.nbytes / max(self.float_nbytes, 1)
        return [
            f"Size: {_size(self.nbytes)}, {share:.1%} of {_size(self.float_nbytes)}",
            f"Output on {_batches(self.batches)}: {'; '.join(figures)}",
        ]

    def _rows(self) -> list[list[str]]:
        static = any(layer.inputs_clipped is not None for layer in self.layers)
        head = ["layer", "scheme", "bytes", "weight error", "clipped"]
        rows = [[*head, *["inputs clipped"] * static, "effect"]]
        for layer in self.layers:
            shares = [layer.weight_error, layer.clipped, *[layer.inputs_clipped] * static]
            cells = ["" if share is None else f"{share:.2%}" for share in shares]
            effect = f"{layer.effect:.6g}" if self.metric == "custom" else f"{layer.effect:.2e}"
            rows.append([layer.name, layer.scheme, f"{layer.nbytes:,}", *cells, effect])
        return rows

    def _footnote(self) -> str:
        part = f", on the first {_batches(self.effect_batches)}" * (
            self.effect_batches < self.batches
        )
        return (
            f"Effect is the output's {_ERRORS[self.metric]} with only that layer quantized{part}."
        )


def described(scheme: Scheme) -> str:
    """Such as "int4 affine per 32"."""
    share = scheme.group_size or ("tensor" if scheme.reduce_axis is None else "channel")
    return f"{scheme.dtype}{' affine' * (not scheme.symmetric)} per {share}"


def _batches(count: int) -> str:
    return f"{count} batch{'es' * (count != 1)}"


def _unit(nbytes: int) -> tuple[int, str]:
    power = min((len(str(nbytes)) - 1) // 3, 3)
    return 1000**power, ("bytes", "kB", "MB", "GB")[power]


def _size(nbytes: int) -> str:
    unit, name = _unit(nbytes)
    return f"{nbytes / unit:.4g} {name}"
