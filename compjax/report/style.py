"""The look of all figures. Colours differ in lightness, and nothing is told by colour alone."""

import io
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PHASE_COLORS = {1: "#f6efd9", 2: "#82bcd0", 3: "#1d3f73"}
EMPTY_COLOR = "#ffffff"
SEQUENTIAL = mpl.colormaps["cividis_r"]  # Dark is high, as for the phases.
MARKERS = "osD^vP<X>*"
GAMMA_LABEL = "initialisation rate γ (larger: smaller weights)"
DECAY_LABEL = "weight decay λ"

RC: Any = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    # Axis and metric names are the user's text, in which `$` is not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
}


def axes_or_new(ax: Axes | None) -> Axes:
    """The given axes, or those of a new pyplot figure, which a notebook shows."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # The report itself needs no display back end.

    return plt.subplots(layout="constrained")[1]


def ink_on(color: Any) -> str:
    """Black or white, whichever reads better on this colour."""
    red, green, blue = mpl.colors.to_rgb(color)
    return "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 0.5 else "white"


def render(figure: Figure, kind: str = "png", dpi: float = 200) -> bytes:
    """A figure as a file's bytes. A very large one gets fewer dots per inch."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=min(dpi, 8000 / max(figure.get_size_inches())))
    return buffer.getvalue()
