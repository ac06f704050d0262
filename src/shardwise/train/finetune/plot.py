"""A picture of a run: loss, gradient norm and throughput by step."""

from pathlib import Path

import numpy as np

from shardwise.train.finetune.logs import HELD_OUT, TRAINING, read_log

_PANELS = {"loss": "Loss", "grad_norm": "Gradient norm\n(before clipping)", "tokens_per_s": "Tokens per second"}


def draw(folder: Path) -> None:
    """Write `training.png` from the logs in `folder`."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    table = np.array([[line.get(key) for key in ("step", *_PANELS)] for line in read_log(folder / TRAINING)], float)
    if not len(table):
        return
    figure = Figure(figsize=(8, 7.5), layout="constrained")
    panels = figure.subplots(len(_PANELS), sharex=True, height_ratios=[3, 2, 2])
    steps, window = table[:, 0], len(table) // 50
    for panel, label, values in zip(panels, _PANELS.values(), table[:, 1:].T, strict=True):
        marker = "." if len(table) < 50 else ""
        panel.plot(steps, values, "C0", marker=marker, linewidth=1, alpha=0.3 if window > 1 else 1, label="training")
        if window > 1:
            smooth = [np.convolve(series, np.ones(window) / window, "valid") for series in (steps, values)]
            panel.plot(*smooth, "C0", label=f"mean of {window} steps")
        if np.isnan(values).all():
            panel.text(0.5, 0.5, "not measured", transform=panel.transAxes, ha="center")
        panel.set_ylabel(label)
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    if held_out := list(read_log(folder / HELD_OUT)):
        panels[0].plot(
            *zip(*((line["step"], line["loss"]) for line in held_out), strict=True), "C1o--", label="held out"
        )
    panels[0].legend(frameon=False)
    for panel in panels[1:]:
        panel.set_ylim(0, panel.get_ylim()[1] * 1.05)
    panels[-1].set_xlabel("Step")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(folder / "training.png", dpi=120)
