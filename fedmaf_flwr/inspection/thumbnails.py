"""An HTML page of sample slices from each scan, with their labels and masks."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.source import map_in_threads
from fedmaf_flwr.inspection.audit import DataAudit
from fedmaf_flwr.report.plotting import MASK_COLOUR, draw_contours, encode_jpeg_uri
from fedmaf_flwr.report.templating import render_page
from fedmaf_flwr.scans.cohort import Cohort, Scan, Slice
from fedmaf_flwr.scans.cropping import compute_crop_box

_MAX_SLICES, _MAX_POSITIVE_SLICES, _THUMBNAIL_SIDE = 6, 4, 168
_PAGE_TITLE = "FedMAF data check"


def is_thumbnail_page(path: Path) -> bool:
    """Return whether the file at `path` starts like a page that `render_thumbnails` returns."""
    with path.open("rb") as file:
        return f"<title>{_PAGE_TITLE}".encode() in file.read(2000)


def render_thumbnails(audit: DataAudit) -> str:
    """Return the page for the scans in `audit`."""
    strips = map_in_threads(partial(_build_strip, audit.cohort), audit.cohort.scans)
    return render_page(
        "check.html", title=_PAGE_TITLE, data=audit.summary, strips=strips, colour=MASK_COLOUR
    )


def _build_strip(cohort: Cohort, scan: Scan) -> dict[str, Any]:
    try:
        pixels = cohort.loaders[scan.id]()
    except InputError:  # The audit's warnings report it.
        return {"scan": scan, "pictures": []}
    crop_box, indices = compute_crop_box(pixels, "release"), range(len(scan.slices))
    positive = [index for index in indices if scan.slices[index].label or pixels.masks[index].any()]
    selected = _sample_evenly(positive, _MAX_POSITIVE_SLICES)
    remaining = [index for index in indices if index not in selected]
    thumbnails = []
    for index in sorted(selected + _sample_evenly(remaining, _MAX_SLICES - len(selected))):
        brain = crop_box.crop_images(pixels.windows[index, 0])
        mask = crop_box.crop_images(pixels.masks[index])
        image = draw_contours(brain, [(mask, MASK_COLOUR, 1)], _THUMBNAIL_SIDE)
        caption = _format_caption(scan.slices[index], is_labelled=cohort.labelled)
        thumbnails.append((caption, encode_jpeg_uri(image)))
    return {"scan": scan, "pictures": thumbnails}


def _sample_evenly(indices: list[int], max_count: int) -> list[int]:
    count = min(max_count, len(indices))
    positions = (np.arange(count) + 0.5) * len(indices) / max(count, 1)
    return [indices[int(position)] for position in positions]


def _format_caption(scan_slice: Slice, *, is_labelled: bool) -> str:
    if not is_labelled or scan_slice.label is None:
        return str(scan_slice.number)
    diagnosis = (", ".join(scan_slice.subtypes) or "bleed") if scan_slice.label else "negative"
    return f"{scan_slice.number}: {diagnosis}"
