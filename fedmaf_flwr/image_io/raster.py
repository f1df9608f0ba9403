"""Strict decoding of 8-bit greyscale PNG and JPEG files."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import JpegImagePlugin, PngImagePlugin

from fedmaf_flwr.image_io.source import MAX_SIDE, RECOPY_REMEDY, InvalidScanError

MAX_IMAGE_BYTES = 100_000_000


def read_image_bytes(path: Path) -> bytes:
    """Return the content of the image file at `path`, after checking its type and size."""
    if not path.is_file() or path.stat().st_size > MAX_IMAGE_BYTES:
        raise _make_error(path, f"not a regular file of at most {MAX_IMAGE_BYTES:,} bytes")
    return path.read_bytes()


def decode_image(
    path: Path, content: bytes | None = None, *, min_side: int = 0
) -> NDArray[np.uint8]:
    """Decode the image at `path`, whose `content` may already have been read.

    A `min_side` above 0 lets a JPEG be decoded faster, downscaled to at least that size.
    """
    content = read_image_bytes(path) if content is None else content
    try:
        if path.suffix.lower() == ".png":
            return _decode_png(content)
        return _decode_jpeg(content, min_side)
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three.
        raise _make_error(path, str(error)) from None


def check_equal_shapes(paths: Sequence[Path], shapes: Sequence[tuple[int, ...]]) -> None:
    """Reject a scan if the images at `paths`, of sizes `shapes`, differ in size."""
    for path, shape in zip(paths, shapes, strict=True):
        if shape != shapes[0]:
            raise InvalidScanError(
                f"the image '{_shorten_path(path)}' is {shape} pixels, but "
                f"'{_shorten_path(paths[0])}' is {shapes[0]}",
                "A scan's images and masks must have one size.",
            )


def _decode_png(content: bytes) -> NDArray[np.uint8]:
    PngImagePlugin.PngImageFile(io.BytesIO(content)).verify()  # Decoding skips the checksums.
    image = PngImagePlugin.PngImageFile(io.BytesIO(content))
    _check_side(image.size)
    if image.mode.startswith("I"):
        raise ValueError("it has 16 bits per pixel, and only 8 are supported")
    return np.asarray(image.convert("L"))


def _decode_jpeg(content: bytes, min_side: int) -> NDArray[np.uint8]:
    import simplejpeg

    _check_side(JpegImagePlugin.JpegImageFile(io.BytesIO(content)).size)
    # Pillow ignores libjpeg's "Corrupt JPEG data" warnings, and returns wrong pixels.
    image = simplejpeg.decode_jpeg(
        content, "GRAY", min_height=min_side, min_width=min_side, strict=True
    )
    return np.asarray(image[..., 0], np.uint8)


def _check_side(size: tuple[int, int]) -> None:
    if max(size) > MAX_SIDE:
        raise ValueError(f"a side is over {MAX_SIDE:,} pixels")


def _make_error(path: Path, cause: str) -> InvalidScanError:
    return InvalidScanError(
        f"the image '{_shorten_path(path)}' cannot be decoded ({cause})", RECOPY_REMEDY
    )


def _shorten_path(path: Path) -> str:
    return "/".join(path.parts[-3:])
