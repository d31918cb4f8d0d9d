"""Draws loss curves."""

from collections.abc import Mapping
from io import BytesIO

from modelyard.training.config import Losses


def draw_run(losses: Losses) -> bytes:
    """Draw one run. It has no name, since every submission that trains the same way shares the picture."""
    return draw_losses({"": losses})


def draw_losses(curves: Mapping[str, Losses]) -> bytes:
    """Draw one PNG for any number of runs, by name: training loss as a line, held-out loss as dots."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    lines, labels = [], []
    for index, (name, summary) in enumerate(curves.items()):
        colour = f"C{index % 10}"
        marker = "." if len(summary.losses) == 1 else ""
        lines += axes.plot(*zip(*summary.losses, strict=True), color=colour, alpha=0.6, marker=marker)
        labels.append(name or "training")
        if summary.held_out_losses:
            lines += axes.plot(*zip(*summary.held_out_losses, strict=True), "o:", color=colour)
            labels.append(f"{name}, held out" if name else "held out")
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(lines, labels, frameon=False).get_texts():
        text.set_parse_math(False)
    figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()
