"""The style of the charts, and images as data URIs so that a page needs no other file."""

import base64
import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from PIL import Image, ImageColor
from scipy.ndimage import binary_dilation

from fedmaf_flwr.report.overlays import Overlay
from fedmaf_flwr.text import escape_text

# Okabe and Ito's palette, which is distinguishable with colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
BLUE, RED = PALETTE[:2]
GREY, GRID_COLOUR = "#5b6672", "#e3e7ec"
MASK_COLOUR, PREDICTED_MASK_COLOUR = "#35c9ff", "#ffb000"
_OVERLAY_SIZE = 512
_MAX_FOREST_LABEL_LENGTH = 44

Legend = tuple[tuple[str, str], ...]  # (name, colour) pairs.


@dataclass(frozen=True)
class Chart:
    title: str
    data_uri: str
    legend: Legend = ()  # The page renders it, since a browser has fonts for every script.


class ForestRow(NamedTuple):
    name: str
    value: float
    interval: tuple[float, float] | None
    is_secondary: bool = False  # Drawn in grey.


def create_axes(xlabel: str, ylabel: str = "", *, size: tuple[float, float] = (5.2, 3.2)) -> Axes:
    """Return styled axes labelled `xlabel` and `ylabel`, on a new figure of `size` inches."""
    width, height = size
    figure = Figure(figsize=size)
    # Fixed margins, because automatic layout renders the figure twice.
    figure.subplots_adjust(0.75 / width, 0.5 / height, 1 - 0.15 / width, 1 - 0.2 / height)
    axes = figure.add_subplot()
    axes.set_xlabel(xlabel, color=GREY, fontsize=9, parse_math=False)
    axes.set_ylabel(ylabel, color=GREY, fontsize=9, parse_math=False)
    axes.tick_params(colors=GREY, labelsize=8.5, length=0, pad=5)
    axes.grid(color=GRID_COLOUR)
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    return axes


def create_round_axes(ylabel: str = "", *, size: tuple[float, float] = (5.2, 3.2)) -> Axes:
    """Return axes of `size` inches with the round on the x axis and `ylabel` on the y axis."""
    axes = create_axes("Round", ylabel, size=size)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    return axes


def render_chart(axes: Axes, title: str, legend: Legend = ()) -> Chart:
    """Render the figure of `axes` as SVG. The page shows `title` and `legend` beside it."""
    figure, svg = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    with warnings.catch_warnings():
        # A site's name may use glyphs that the chart's font lacks. The tables show it in full.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Chart(title, _encode_data_uri("image/svg+xml", svg), legend)


def plot_forest(
    rows: Sequence[ForestRow], title: str, metric_name: str, reference: float | None = None
) -> Chart:
    """Plot the value and interval of `metric_name` in each of `rows`, under `title`.

    A vertical line marks `reference`, if it is given.
    """
    width = 5.6
    suffix = ", with its 95% interval" if any(row.interval for row in rows) else ""
    axes = create_axes(metric_name + suffix, size=(width, 0.9 + 0.24 * len(rows)))
    if reference is not None:
        axes.axvline(reference, color=GREY, linestyle="--", linewidth=1)
    for index, row in enumerate(rows):
        colour = GREY if row.is_secondary else BLUE
        if row.interval:
            axes.plot(row.interval, [index, index], color=colour, linewidth=1.2)
        axes.plot(row.value, index, "o", color=colour, markersize=4)
    labels = [format_axis_label(row.name, _MAX_FOREST_LABEL_LENGTH) for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False, fontsize=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.locator_params("x", nbins=5)
    axes.figure.subplots_adjust(left=(0.3 + 0.062 * max(map(len, labels))) / width, right=0.95)
    return render_chart(axes, title)


def format_axis_label(name: str, max_length: int) -> str:
    """Escape `name`, and truncate its middle to `max_length`: names often differ at one end."""
    text, half = escape_text(name), max_length // 2
    return text if len(text) <= max_length else f"{text[: half - 1]}…{text[-half:]}"


def draw_overlay(overlay: Overlay) -> str:
    """Return the slice of `overlay` with the contours of both masks, as a data URI."""
    # The true contour is wider, so that it stays visible where the two coincide.
    regions = ((overlay.mask, MASK_COLOUR, 5), (overlay.predicted_mask, PREDICTED_MASK_COLOUR, 3))
    return encode_jpeg_uri(draw_contours(overlay.image, regions, _OVERLAY_SIZE))


def draw_contours(
    image: NDArray[np.uint8], regions: Iterable[tuple[NDArray[np.bool_], str, int]], size: int
) -> Image.Image:
    """Resize the greyscale `image` to `size` pixels square, and draw contours on it.

    Each of `regions` is a (mask, colour, thickness). A contour lies outside its mask.
    """
    pixels = np.array(Image.fromarray(image).resize((size, size)).convert("RGB"))
    for mask, colour, thickness in regions:
        if mask.any():
            mask_image = Image.fromarray(mask.astype(np.uint8) * np.uint8(255))
            # Box filtering preserves a region that is smaller than an output pixel.
            resized = np.asarray(mask_image.resize((size, size), Image.Resampling.BOX)) > 0
            contour = binary_dilation(resized, iterations=thickness) & ~resized
            pixels[contour] = ImageColor.getrgb(colour)
    return Image.fromarray(pixels)


def encode_jpeg_uri(image: Image.Image) -> str:
    """Return `image` as a JPEG data URI."""
    jpeg = io.BytesIO()
    image.save(jpeg, format="JPEG", quality=88, subsampling=0)
    return _encode_data_uri("image/jpeg", jpeg)


def _encode_data_uri(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
