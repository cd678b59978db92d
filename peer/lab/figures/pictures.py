"""One picture for each experiment's numbers."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from peer.lab.figures.chapter import TOLERANCE

Rows = list[dict[str, Any]]

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#009e73", "#e69f00", "#d55e00", "#000000", "#cc79a7", "#56b4e9"]


def table(rows: Rows) -> Figure:
    figure, (axes,) = _figure(f"Gossip among {rows[0]['peers']} peers")
    for row in rows:
        axes.semilogy(row["errors"], marker=".", markersize=4)
    axes.axhline(TOLERANCE, color="0.4", linestyle=":")
    axes.set(xlabel="round", ylabel="farthest peer's distance from the mean", ylim=(TOLERANCE / 10, 10))
    cells = [[r["topology"], f"{r['gap']:.3f}", r["rounds"], f"{r['models_sent']:g}"] for r in rows]
    heads = ["topology", "gap", "rounds", "models sent"]
    drawn = axes.table(cells, colLabels=heads, bbox=(0.44, 0.66, 0.54, 0.31), zorder=3)
    for cell in drawn.get_celld().values():
        cell.set_edgecolor("0.8")
    for line in range(len(rows)):
        drawn[line + 1, 0].set_text_props(color=COLOURS[line], weight="bold")
    return figure


def ring_sweep(rows: Rows) -> Figure:
    figure, (axes,) = _figure("Gossip on a ring: twice the peers, four times the rounds")
    peers, rounds, gaps = (np.array([row[key] for row in rows]) for key in ("peers", "rounds", "gap"))
    axes.loglog(peers, rounds, marker="o", label="rounds to within 1e-6 of the mean")
    axes.loglog(peers, 1 / gaps, marker="s", linestyle="--", label="1 / spectral gap")
    for n, height in [*zip(peers, rounds, strict=True), *zip(peers, 1 / gaps, strict=True)]:
        axes.annotate(f"{height:,.0f}", (n, height), (-3, 7), textcoords="offset points", ha="center")
    axes.set_xticks(peers, map(str, peers))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="peers", ylabel="rounds", ymargin=0.1)
    axes.legend()
    return figure


def steady_errors(curves: Rows) -> Figure:
    setups: dict[str, Rows] = {}
    for curve in curves:
        setups.setdefault("{topology}, τ = {tau}, μ = {mu:g}".format(**curve), []).append(curve)
    figure, panels = _figure("Figure 2: tracking with one sample a step", len(setups))
    for axes, (title, group) in zip(panels, setups.items(), strict=True):
        for curve in group:
            middles = curve["block"] * (np.arange(len(curve["msd_db"])) + 0.5)
            label = "ε = {epsilon:g}: {steady_db:.1f} dB".format(**curve)
            axes.plot(middles, curve["msd_db"], linewidth=1.2, label=label)
        axes.set(title=title, xlabel="iteration")
        axes.legend(title="steady MSD")
    panels[0].set_ylabel("MSD (dB)")
    return figure


def consensus_errors(curves: Rows) -> Figure:
    tau, points = curves[0]["tau"], len(curves[0]["error_db"])
    figure, (axes,) = _figure(f"Figure 3: consensus error on a hypercube, τ = {tau}")
    for curve in curves:
        axes.plot(
            curve["error_db"], marker="o", markersize=4, markevery=tau, label=f"ε = {curve['epsilon']:g}"
        )
    axes.set(xlabel="iteration (a dot ends each cycle)", ylabel="consensus error (dB)")
    axes.set_xticks(range(0, points, tau))
    axes.legend()
    return figure


def tuned_runs(runs: Rows) -> Figure:
    figure, (axes,) = _figure("Figure 4: tracking with exact gradients and a tuned step size")
    for run in runs:
        error = f", ε = {run['epsilon']:.2g}" if run["epsilon"] else ""
        label = f"{run['graph']} (τ = {run['tau']}{error}, μ = {run['mu']:.2g}): {run['iterations']:,}"
        style = "--" if run["epsilon"] else "-"
        axes.semilogx(range(1, run["iterations"] + 1), run["msd_db"][1:], style, label=label)
    axes.set(xlabel="iteration", ylabel="MSD (dB)", ylim=(-100, 15))
    figure.legend(loc="outside lower center", ncols=2, frameon=False, title="iterations to -100 dB")
    figure.set_figheight(5.8)
    return figure


def _figure(title: str, columns: int = 1) -> tuple[Figure, Any]:
    figure = Figure(figsize=(6.5 + 1.5 * columns, 4.5), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    for axes in panels:
        axes.set_prop_cycle(color=COLOURS)
        axes.grid(color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels
