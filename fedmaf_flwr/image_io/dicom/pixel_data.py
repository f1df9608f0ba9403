"""Decoding of DICOM pixel data to Hounsfield units."""

import os
import re
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels.utils import pixel_array

from fedmaf_flwr.image_io.dicom.codestream import check_codestream
from fedmaf_flwr.image_io.dicom.files import read_dataset
from fedmaf_flwr.image_io.dicom.headers import DicomFrame
from fedmaf_flwr.image_io.source import InvalidScanError, check_size
from fedmaf_flwr.image_io.volume import (
    AIR_HU_RANGE,
    MIN_AIR_FRACTION,
    PADDING_HU,
    to_hounsfield,
)

_STDERR_DESCRIPTOR = 2
_STDERR_LOCK = threading.Lock()
_CORRUPTION_PATTERN = re.compile(rb"Corrupt JPEG data|Premature end of JPEG")
_MIN_VISIBLE_PADDING_HU = -1000
_MIN_WRAPPED_PADDING = 2**16 - 4096


def decode_frames(frames: Iterable[DicomFrame]) -> Iterator[NDArray[np.int16]]:
    """Yield the HU of each of `frames`, with padding set to PADDING_HU."""
    path, dataset = None, Dataset()
    for frame in frames:
        check_size(1, *frame.shape)
        try:
            if frame.path != path:  # A multi-frame file is read once.
                path, dataset = frame.path, read_dataset(frame.path)
            stored = _decode_stored_values(dataset, frame.frame_index).reshape(frame.shape)
            hounsfield = _convert_stored_values(stored, frame, dataset)
        except InvalidScanError:
            raise
        except Exception as error:  # Each decoder raises its own types.
            raise InvalidScanError(
                f"the pixel data of '{frame.path.name}' is truncated, corrupt or in an unsupported "
                f"compression ({type(error).__name__})",
                "Export it again, uncompressed or losslessly compressed.",
            ) from None
        yield hounsfield


def _decode_stored_values(dataset: Dataset, frame_index: int | None) -> NDArray[Any]:
    check_codestream(dataset, frame_index)
    syntax = dataset.file_meta.TransferSyntaxUID
    # GDCM aborts the process on some damaged JPEG-LS data.
    plugin = "pyjpegls" if syntax in uid.JPEGLSTransferSyntaxes else ""
    with _raise_jpeg_warnings() if syntax in uid.JPEGTransferSyntaxes else nullcontext():
        return pixel_array(dataset, index=frame_index, decoding_plugin=plugin)


def _convert_stored_values(
    stored: NDArray[Any], frame: DicomFrame, dataset: Dataset
) -> NDArray[np.int16]:
    values = stored
    if stored.dtype.kind == "u" and frame.slope == 1 and frame.intercept > AIR_HU_RANGE[1]:
        values = _unwrap_negative_values(stored, frame.intercept, int(dataset.BitsStored))
    elif stored.dtype == np.uint16 and frame.slope == 1 and frame.intercept > PADDING_HU:
        # Negative padding that is declared unsigned would be denser than metal.
        values = np.where(stored >= _MIN_WRAPPED_PADDING, stored.view(np.int16), stored)
    hounsfield = to_hounsfield(values, frame.slope, frame.intercept)
    if (padding := dataset.get("PixelPaddingValue")) is None:
        return hounsfield
    limit = dataset.get("PixelPaddingRangeLimit")
    # The attributes can be signed when the pixels are unsigned, and the reverse.
    low, high = np.sort(
        np.array([padding, padding if limit is None else limit]).astype(stored.dtype)
    )
    if high * frame.slope + frame.intercept <= _MIN_VISIBLE_PADDING_HU:
        return hounsfield
    return np.where((stored >= low) & (stored <= high), np.int16(PADDING_HU), hounsfield)


def _unwrap_negative_values(stored: NDArray[Any], intercept: float, bits: int) -> NDArray[Any]:
    """Fix signed values that are declared unsigned, which puts air at the top of the range."""
    signed = stored.astype(np.int32) - 2**bits
    low, high = (bound - intercept for bound in AIR_HU_RANGE)
    if np.mean((signed >= low) & (signed <= high)) < MIN_AIR_FRACTION:
        return stored
    # With 12 bits, dense bone is above half of the range, and must stay positive.
    return np.where(signed >= (low if bits <= 12 else -(2 ** (bits - 1))), signed, stored)


@contextmanager
def _raise_jpeg_warnings() -> Iterator[None]:
    """Raise ValueError if GDCM reports corrupt data, which it only prints to the C stderr.

    GDCM holds the GIL while it decodes, so the lock costs no parallelism.
    """
    with _STDERR_LOCK, tempfile.TemporaryFile() as capture:
        original_descriptor = os.dup(_STDERR_DESCRIPTOR)
        os.dup2(capture.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
            os.close(original_descriptor)
        capture.seek(0)
        output = capture.read()
    if _CORRUPTION_PATTERN.search(output):
        raise ValueError(output)
    if output:  # Another thread wrote it.
        os.write(_STDERR_DESCRIPTOR, output)
