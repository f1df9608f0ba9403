"""preview.png: a scan's three highest-scoring slices, with the predicted mask and the verdict."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from fedmaf_flwr.image_io.volume import VolumeSource
from fedmaf_flwr.prediction.analysis import ScanAnalysis
from fedmaf_flwr.report.formatting import format_probability
from fedmaf_flwr.report.plotting import PREDICTED_MASK_COLOUR, draw_contours
from fedmaf_flwr.report.statements import RESEARCH_ONLY
from fedmaf_flwr.scans.cropping import compute_crop_box
from fedmaf_flwr.storage.files import write_atomically

_SLICE_COUNT, _SLICE_SIZE, _BAND_HEIGHT = 3, 420, 30


def write_preview(path: Path, analysis: ScanAnalysis) -> None:
    """Write the preview of `analysis` to `path`."""
    pixels, masks, slices = analysis.pixels, analysis.masks, analysis.decisions
    crop_box, font = compute_crop_box(pixels, "release"), ImageFont.load_default(15)
    preview = Image.new("RGB", (_SLICE_COUNT * _SLICE_SIZE, _SLICE_SIZE + 2 * _BAND_HEIGHT))
    canvas = ImageDraw.Draw(preview)
    for index, row in enumerate(slices.nlargest(_SLICE_COUNT, "score").sort_index().index):
        left, image = index * _SLICE_SIZE, crop_box.crop_images(pixels.windows[row, 0])
        regions = (
            [] if masks is None else [(crop_box.crop_images(masks[row]), PREDICTED_MASK_COLOUR, 2)]
        )
        preview.paste(draw_contours(image, regions, _SLICE_SIZE), (left, _BAND_HEIGHT))
        caption = f"Slice {slices['slice'][row]}, score {format_probability(slices['score'][row])}"
        canvas.text((left + 10, _BAND_HEIGHT + 6), caption, font=font)
        if isinstance(analysis.source, VolumeSource):  # A 2D image does not record laterality.
            for side, offset in (("R", 14), ("L", _SLICE_SIZE - 14)):
                position = (left + offset, _BAND_HEIGHT + _SLICE_SIZE / 2)
                canvas.text(position, side, font=font, anchor="mm")
    canvas.text((10, _BAND_HEIGHT / 2), analysis.finding.verdict, font=font, anchor="lm")
    footer_position = (10, _SLICE_SIZE + 1.5 * _BAND_HEIGHT)
    canvas.text(footer_position, RESEARCH_ONLY, PREDICTED_MASK_COLOUR, font, "lm")
    with write_atomically(path) as temporary_path:
        preview.save(temporary_path, "PNG", compress_level=1)
