"""The style of all figures."""

import colorsys
import itertools
from collections.abc import Iterator
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

# From Okabe and Ito's palette, which readers with a colour-vision deficiency can tell apart.
COLORS = {"rud_td3": "#D55E00", "td3": "#0072B2", "rud_ddpg": "#E69F00", "ddpg": "#009E73", "ppo": "#CC79A7"}
COLORS |= {"baselines_ddpg": "#56B4E9"}
HUES = ["#000000", "#0072B2", "#009E73", "#E69F00", "#D55E00"]  # from the shortest block to the longest
FORMATS = ("png", "pdf")

apply_style = mpl.rc_context(
    {
        "text.parse_math": False,  # A name from a config is plain text, whatever dollar signs it holds.
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.alpha": 0.25,
        "legend.fontsize": 7.5,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
)


def generate_extra_colors() -> Iterator[str]:
    """Yield the rest of that palette, four of Paul Tol's colors, and then evenly spread hues."""
    yield from ["#000000", "#882255", "#999933", "#332288", "#44AA99"]
    for turn in itertools.count():
        yield mpl.colors.to_hex(colorsys.hsv_to_rgb(turn * 0.618034 % 1, 0.8, 0.7))


def generate_line_colors() -> Iterator[str]:
    yield from COLORS.values()
    yield from generate_extra_colors()


def generate_shades(color: str, count: int, alone: bool) -> np.ndarray:
    """Return colors for one variant's values of F: hues if it is `alone`, and else shades of its color."""
    if alone and count > 2:
        return LinearSegmentedColormap.from_list("", HUES)(np.linspace(0, 1, count))
    ramp = LinearSegmentedColormap.from_list("", ["white", color, "black"])
    return ramp(np.linspace(0.3, 0.85, count) if count > 2 else [0.5, 0.8])


def save_figure(figure: Figure, out: Path, name: str, plain: bool = False) -> None:
    for text in figure.texts if plain else []:  # the title and the caption
        text.set_visible(False)
    crop = "tight" if plain else None
    figure.savefig(out / f"{name}.png", dpi=150, bbox_inches=crop)
    # Without a date, equal runs give equal bytes.
    figure.savefig(out / f"{name}.pdf", metadata={"CreationDate": None}, bbox_inches=crop)
