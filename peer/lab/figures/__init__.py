"""`peer simulate figures`: published experiments, rerun on the daemon's algorithms. See docs/results.md."""

from peer.lab.figures.drawing import draw_figures

__all__ = ["draw_figures"]
