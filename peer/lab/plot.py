"""A trial's losses over time, with its faults marked."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from peer.errors import UsageError
from peer.lab.trial import Trial

MOST_LABELS = 40


def plot_trial(trial: Trial, path: Path) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    axes = figure.subplots()
    metric = "loss" if any("loss" in sample.status["metrics"] for sample in trial.samples) else "train_loss"
    losses = []
    for daemon in trial.daemons:
        points, life = [], 1
        for sample in (sample for sample in trial.samples if sample.peer == daemon.index):
            if sample.life != life:
                points.append((math.nan, math.nan))  # a gap while it was dead
            loss, life = sample.status["metrics"].get(metric), sample.life
            points.append((sample.seconds, math.nan if loss is None else loss))
        axes.plot([x for x, _ in points], [y for _, y in points], linewidth=1.3, label=f"peer {daemon.index}")
        losses += [y for _, y in points if not math.isnan(y)]
    if losses and min(losses) > 0:
        axes.set_yscale("log")
    faults = [event for event in trial.timeline if event.is_fault]
    for event in faults:
        axes.axvline(event.seconds, color="0.6", linewidth=0.7, linestyle=":")
        if len(faults) <= MOST_LABELS:
            place = {"transform": axes.get_xaxis_transform(), "rotation": 90, "ha": "right", "va": "top"}
            axes.text(event.seconds, 0.99, event.text, fontsize=8, color="0.25", parse_math=False, **place)  # type: ignore[arg-type]
    axes.set(xlabel="seconds", ylabel="held-out loss" if metric == "loss" else "training loss")
    if len(trial.daemons) <= 10:
        figure.legend(loc="outside right upper", frameon=False)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise UsageError(f"--plot: cannot write {path}: {error}") from None
