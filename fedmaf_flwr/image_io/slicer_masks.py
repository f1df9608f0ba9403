"""3D Slicer's .seg.nrrd masks, for DICOM and NIfTI scans."""

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.image_io.directories import format_relative_path
from fedmaf_flwr.image_io.nifti import MASK_WORD_PATTERN
from fedmaf_flwr.image_io.segments import LPS_TO_RAS, REDRAW_REMEDY, LabelMapBuilder
from fedmaf_flwr.image_io.source import (
    MAX_VOXELS,
    RECOPY_REMEDY,
    DiscoveredScans,
    InvalidScanError,
    check_inflated_size,
)
from fedmaf_flwr.image_io.volume import LabelMap, MaskFile, VolumeSource
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry
from fedmaf_flwr.scans.identifiers import normalize_id

_SUFFIX = ".seg.nrrd"
_SPACE_TO_RAS = {
    "left-posterior-superior": LPS_TO_RAS,
    "lps": LPS_TO_RAS,
    "right-anterior-superior": np.eye(4),
    "ras": np.eye(4),
}
_MAX_SEGMENTS = 255
_MIN_RETAINED_FRACTION = 0.5
_UNPAIRED_MASK = InvalidScanError(
    "a mask that names no single scan", "Name it after its scan, or put it in the scan's directory."
)


def attach_slicer_masks(root: Path, paths: Sequence[Path], discovered: DiscoveredScans) -> None:
    """Pair each mask in `paths`, under `root`, with a scan in `discovered` by name or directory."""
    indices: dict[str, set[int]] = defaultdict(set)
    for index, source in enumerate(discovered.sources):
        for key in ("", normalize_id(source.id), normalize_id(source.patient), *source.aliases):
            indices[key].add(index)
    for path in paths:
        item = format_relative_path(root, path)
        parts = [MASK_WORD_PATTERN.sub("", part) for part in item[: -len(_SUFFIX)].split("/")]
        parts = list(filter(None, parts))
        # The full path is tried first, then the file name, then each enclosing directory.
        names = ["/".join(parts), *parts[-1:]]
        names += ["/".join(parts[:depth]) for depth in range(len(parts) - 1, 0, -1)]
        matches = next(filter(None, (indices.get(normalize_id(name)) for name in names)), set())
        if len(matches) == 1 and isinstance(
            source := discovered.sources[min(matches)], VolumeSource
        ):
            mask_files = (*source.mask_files, MaskFile(path, _read_mask))
            discovered.sources[min(matches)] = replace(source, mask_files=mask_files)
        else:
            discovered.excluded.append(_UNPAIRED_MASK.to_exclusion("file", item))


def _read_mask(path: Path, geometry: VolumeGeometry) -> LabelMap:
    try:
        header, layers = _read_layers(path)
        affine = _build_affine(header)
        prefixes = [key[:-5] for key in header if re.fullmatch(r"Segment[0-9]+_Name", key)]
        if len(prefixes) > _MAX_SEGMENTS:
            raise ValueError
        names = {number: header[f"{prefix}_Name"] for number, prefix in enumerate(prefixes, 1)}
        builder = LabelMapBuilder(geometry, names)
        # Without segment names, the file is a plain label map.
        block = np.zeros(layers.shape[1:], np.uint16) if names else layers.max(axis=0)
        for number in builder.segment_numbers:
            # Files from before Slicer 4.11 have one binary layer per segment.
            prefix = prefixes[number - 1]
            layer = layers[int(header.get(f"{prefix}_Layer", number - 1))]
            value = header.get(f"{prefix}_LabelValue")
            block[layer > 0 if value is None else layer == int(value)] = number
        builder.add_block(block.astype(np.uint16), affine, range(geometry.canonical_shape[0]))
    except InvalidScanError:
        raise
    except Exception as error:  # pynrrd, zlib and a malformed header raise unrelated types.
        raise InvalidScanError(
            f"'{path.name}' is truncated, corrupt or not a segmentation ({type(error).__name__})",
            RECOPY_REMEDY,
        ) from None
    mask = builder.build_label_map()
    expected_ml = np.count_nonzero(block) * abs(np.linalg.det(affine[:3, :3])) / 1000
    actual_ml = geometry.compute_volume_ml(mask.values > 0)
    if actual_ml is not None and actual_ml < _MIN_RETAINED_FRACTION * expected_ml:
        raise InvalidScanError(
            f"only {actual_ml:.1f} of its {expected_ml:.1f} mL lie on the scan", REDRAW_REMEDY
        )
    return mask


def _read_layers(path: Path) -> tuple[dict[str, Any], NDArray[Any]]:
    """Return the header and the voxels as (layers, i, j, k)."""
    with path.open("rb") as file:
        header = nrrd.read_header(file)
        data_offset, voxel_count = file.tell(), prod(map(int, header["sizes"]))
        is_gzip = header["encoding"] in ("gzip", "gz")
        is_detached = "data file" in header or "datafile" in header
        if is_detached or not (is_gzip or header["encoding"] == "raw"):
            raise InvalidScanError(
                "it is not one raw or gzip file", "Save it again from 3D Slicer."
            )
        if voxel_count > MAX_VOXELS:
            raise InvalidScanError(f"it has over {MAX_VOXELS:,} voxels", REDRAW_REMEDY)
        if is_gzip:
            check_inflated_size(file, 4 * voxel_count, window_bits=16 + zlib.MAX_WBITS)
            file.seek(data_offset)
        voxels = nrrd.read_data(header, file)
    return header, voxels if voxels.ndim == 4 else voxels[None]


def _build_affine(header: dict[str, Any]) -> FloatArray:
    affine = np.eye(4)
    affine[:3, :3] = np.array(header["space directions"][-3:], float).T
    affine[:3, 3] = header["space origin"]
    return np.asarray(_SPACE_TO_RAS[header["space"].lower()] @ affine)
