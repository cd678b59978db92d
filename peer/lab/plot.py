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
        points: list[tuple[float, float]] = []
        for sample in (sample for sample in trial.samples if sample.peer == daemon.index):
            if points and sample.seconds - points[-1][0] > 3 * trial.sample_interval:
                points.append((math.nan, math.nan))  # a gap while it was dead or frozen
            loss = sample.status["metrics"].get(metric)
            points.append((sample.seconds, math.nan if loss is None else loss))
        axes.plot([x for x, _ in points], [y for _, y in points], linewidth=1.3, label=f"peer {daemon.index}")
        losses += [y for _, y in points if not math.isnan(y)]
    if losses and min(losses) > 0:
        axes.set_yscale("log")
    labels: dict[float, str] = {}
    for event in (event for event in trial.timeline if event.is_fault):
        axes.axvline(event.seconds, color="0.6", linewidth=0.7, linestyle=":")
        near = [at for at in labels if event.seconds - at < trial.seconds / 80]
        labels.update({near[0]: f"{labels[near[0]]}; {event.text}"} if near else {event.seconds: event.text})
    for at, text in labels.items() if len(labels) <= MOST_LABELS else ():
        top = axes.get_xaxis_transform()
        axes.text(at, 0.99, text, transform=top, rotation=90, ha="right", va="top", fontsize=8, color="0.25")
    axes.set(xlabel="seconds", ylabel="held-out loss" if metric == "loss" else "training loss")
    if len(trial.daemons) <= 10:
        figure.legend(loc="outside right upper", frameon=False)
    try:
        figure.savefig(path, dpi=120)
    except (OSError, ValueError) as error:
        raise UsageError(f"--plot: cannot write {path}: {error}") from None
