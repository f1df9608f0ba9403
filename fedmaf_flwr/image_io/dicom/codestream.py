"""Validation of a compressed frame's own header, before a native decoder reads it.

Decoders allocate by the size in that header, not by Rows and Columns, and GDCM crashes the
process on some malformed headers.
"""

import struct
from collections.abc import Iterator

from pydicom import Dataset, uid
from pydicom.encaps import get_frame

_START_OF_SCAN = 0xDA
_START_OF_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)  # The last is JPEG-LS.
# Huffman and quantisation tables, restart interval, JPEG-LS parameters, comment, application data.
_TABLE_MARKERS = (0xC4, 0xDB, 0xDD, 0xF8, 0xFE, *range(0xE0, 0xF0))
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_MAX_HEADER_SEGMENTS = 1000


def check_codestream(dataset: Dataset, frame_index: int | None) -> None:
    """Raise an exception unless frame `frame_index` of `dataset` declares the dataset's size."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_compressed or syntax == uid.RLELossless:
        return
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    codestream = get_frame(dataset.PixelData, frame_index or 0, number_of_frames=frame_count)
    if syntax in uid.JPEG2000TransferSyntaxes:
        right, bottom, left, top, *_, component_count = struct.unpack_from(
            ">8IH", codestream, codestream.index(_JPEG_2000_START) + 8
        )
        shapes = [(bottom - top, right - left, component_count)]
    else:
        shapes = list(_read_jpeg_shapes(codestream, dataset.BitsAllocated))
    if shapes != [(dataset.Rows, dataset.Columns, 1)]:
        raise ValueError(f"the codestream declares the sizes {shapes}")


def _read_jpeg_shapes(codestream: bytes, max_precision: int) -> Iterator[tuple[int, int, int]]:
    """Yield (rows, columns, components) of each frame header that precedes the first scan."""
    offset = 2
    for _ in range(_MAX_HEADER_SEGMENTS):
        while codestream[offset : offset + 2] == b"\xff\xff":  # Fill bytes.
            offset += 1
        prefix, marker, length = struct.unpack_from(">BBH", codestream, offset)
        if prefix != 0xFF or marker not in (
            _START_OF_SCAN,
            *_START_OF_FRAME_MARKERS,
            *_TABLE_MARKERS,
        ):
            raise ValueError(f"no valid JPEG marker at byte {offset}")
        if marker == _START_OF_SCAN:
            return
        if marker in _START_OF_FRAME_MARKERS:
            precision, rows, columns, components = struct.unpack_from(
                ">BHHB", codestream, offset + 4
            )
            if not 2 <= precision <= max_precision:
                raise ValueError(f"a JPEG precision of {precision} bits")
            yield rows, columns, components
        offset += 2 + length
    raise ValueError("no JPEG scan")
