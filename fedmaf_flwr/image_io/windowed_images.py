"""A scan stored as 8-bit images in a display window, and its conversion to Hounsfield units."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import override

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.image_io.raster import check_equal_shapes, decode_image, read_image_bytes
from fedmaf_flwr.image_io.source import InvalidScanError, ScanSource, ScanSummary, check_size
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.duplicates import compute_signature
from fedmaf_flwr.scans.windows import apply_windows

HuRange = tuple[float, float]

_CLIPPED_LOW_HU, _CLIPPED_HIGH_HU = -1000, 1000
_REQUIRED_HU_RANGE = (10, 65)  # From cerebrospinal fluid to acute blood.
_MAX_WIDTH = 400
_PARENCHYMA_HU = 32
_JPEG_RINGING_GREYS = 5  # JPEG noise moves a saturated pixel this far into the window.


@dataclass(frozen=True, slots=True)
class DisplayWindow:
    """The window in which an image was saved. An unknown `level` is estimated from the pixels."""

    level: float | None
    width: float

    @property
    def level_bounds(self) -> tuple[float, float]:
        """The stated level, or the levels of brain windows of this width that show 0 to 70 HU."""
        if self.level is not None:
            return self.level, self.level
        return min(35, max(30, 70 - self.width / 2)), max(35, min(50, self.width / 2))

    @property
    def known_hu_range(self) -> HuRange:
        """The range that the window keeps at any level within `level_bounds`."""
        min_level, max_level = self.level_bounds
        return max_level - self.width / 2, min_level + self.width / 2

    @property
    def is_brain_window(self) -> bool:
        (low, high), (required_low, required_high) = self.known_hu_range, _REQUIRED_HU_RANGE
        return low <= required_low and high >= required_high and self.width <= _MAX_WIDTH


def compute_common_hu_range(windows: Iterable[DisplayWindow]) -> HuRange | None:
    """Return the range that all the brain windows among `windows` keep, if there are any."""
    ranges = [window.known_hu_range for window in set(windows) if window.is_brain_window]
    if not ranges:
        return None
    return float(max(low for low, _ in ranges)), float(min(high for _, high in ranges))


def check_window(window: DisplayWindow) -> None:
    """Reject `window` unless it distinguishes blood from brain."""
    if not window.is_brain_window:
        level = "unknown" if window.level is None else f"{window.level:g}"
        raise InvalidScanError(
            f"its window (level {level}, width {window.width:g}) is not a brain window",
            "Export it in a window that covers {} to {} HU and is at most {} HU wide.".format(
                *_REQUIRED_HU_RANGE, _MAX_WIDTH
            ),
        )


@dataclass(frozen=True, kw_only=True)
class WindowedImageSource(ScanSource):
    """A scan, or a single slice, of an image cohort.

    Every image of the cohort is reduced to the same `known_hu_range`. Otherwise the network could
    infer an image's window from its histogram, and windows correlate with labels.
    """

    paths: tuple[Path, ...]
    windows: tuple[DisplayWindow, ...]
    known_hu_range: HuRange

    @override
    def list_files(self) -> list[Path]:
        return list(self.paths)

    @override
    def describe_parameters(self) -> str:
        return f"{super().describe_parameters()} {self.windows} {self.known_hu_range}"

    @override
    def summarize_content(self) -> ScanSummary:
        digest = hashlib.sha256(f"{self.known_hu_range}".encode())
        for path, window in zip(self.paths, self.windows, strict=True):
            digest.update(f"{window.level} {window.width}".encode() + read_image_bytes(path))
        pixels = self.load_pixels()
        # A cohort of single slices is a supported input, and needs no warning.
        reason = self.get_incomplete_reason(pixels) if len(self.paths) > 1 else ""
        return ScanSummary(
            compute_signature(digest.hexdigest(), pixels.windows[:, 0]),
            warnings=(*self.warnings, *filter(None, [reason])),
        )

    @override
    def load_pixels(self) -> Pixels:
        images: list[NDArray[np.uint8]] = []
        for path in self.paths:
            images.append(decode_image(path))
            check_size(len(self.paths), *images[-1].shape)
        check_equal_shapes(self.paths, [image.shape for image in images])
        levels = {
            window: _estimate_level(
                window,
                [image for image, own in zip(images, self.windows, strict=True) if own == window],
            )
            for window in set(self.windows)
        }
        windows = np.empty((len(images), 2, *images[0].shape), np.uint8)
        for index, (path, window) in enumerate(zip(self.paths, self.windows, strict=True)):
            margin = 0 if path.suffix.lower() == ".png" else _JPEG_RINGING_GREYS
            hounsfield = self._convert_grey_levels(levels[window], window.width, margin)
            lookup_table = apply_windows(hounsfield[None, None])[0, :, 0]
            lookup_table.take(images[index], axis=1, out=windows[index], mode="clip")
        masks = np.zeros((len(images), *images[0].shape), np.bool_)
        return Pixels(windows, masks, is_cropped=False)

    def _convert_grey_levels(self, level: float, width: float, margin: int) -> NDArray[np.int16]:
        """Return the HU of each grey level. Levels within `margin` of 0 or 255 are clipped."""
        greys, (low, high) = np.arange(256), self.known_hu_range
        # Rounding recovers the scanner's integers, so that no window leaves its own quantisation.
        hounsfield = np.rint(level + width * (greys / 255 - 0.5))
        is_low = (hounsfield <= low) | (greys <= margin)
        is_high = (hounsfield >= high) | (greys >= 255 - margin)
        converted = np.select([is_low, is_high], [_CLIPPED_LOW_HU, _CLIPPED_HIGH_HU], hounsfield)
        return converted.astype(np.int16)


def _estimate_level(window: DisplayWindow, images: Sequence[NDArray[np.uint8]]) -> float:
    """Return the level within `window`'s bounds that gives the dominant tissue the HU of brain."""
    if window.level is not None:
        return window.level
    histogram = sum(np.bincount(image[::2, ::2].ravel(), minlength=256) for image in images)
    offsets = window.width * (np.arange(256) / 255 - 0.5)
    # A kernel density estimate with a bandwidth of 3 HU, over the unclipped grey levels.
    weights = np.exp(-0.5 * ((offsets[:, None] - offsets[1:-1]) / 3) ** 2)
    mode = offsets[(weights @ np.asarray(histogram)[1:-1]).argmax()]
    # Integer HU stay integers only if the window's lower edge is an integer.
    lower_edge = round(_PARENCHYMA_HU - mode - window.width / 2)
    return float(np.clip(lower_edge + window.width / 2, *window.level_bounds))
