"""Figures and the HTML page. Plot functions draw on Matplotlib axes and return them."""

from compjax.report.curves import plot_curves
from compjax.report.diagram import plot_metric, plot_phases

__all__ = ["plot_curves", "plot_metric", "plot_phases"]
