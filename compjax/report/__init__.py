"""Figures and the HTML page. Plot functions draw on Matplotlib axes and return them."""

from compjax.report.curves import plot_curves
from compjax.report.diagnosis import plot_scores
from compjax.report.diagram import plot_metric, plot_phases
from compjax.report.exposure import plot_exposure

__all__ = ["plot_curves", "plot_exposure", "plot_metric", "plot_phases", "plot_scores"]
