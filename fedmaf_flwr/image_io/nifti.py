"""NIfTI scans, and the NIfTI masks that are paired with them by name."""

import gzip
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, override

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from numpy.typing import NDArray

from fedmaf_flwr.image_io.directories import format_relative_path
from fedmaf_flwr.image_io.source import (
    MAX_SIDE,
    RECOPY_REMEDY,
    DiscoveredScans,
    InvalidScanError,
    check_size,
)
from fedmaf_flwr.image_io.volume import (
    LabelMap,
    MaskFile,
    VolumeSource,
    build_geometry,
    to_hounsfield,
)
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry
from fedmaf_flwr.scans.identifiers import normalize_id

NIFTI_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)

_MASK_WORDS = r"masks?|labels?(tr|ts)?|segs?|segmentations?|gt|ground[ _-]?truths?"
_IMAGE_WORDS = r"images?(tr|ts)?|imgs?|(ct[ _-]?)?scans?|ct|volumes?"
# An entire directory or file name, or its first or last word. _0000 is nnU-Net's channel suffix.
MASK_WORD_PATTERN = re.compile(rf"^({_MASK_WORDS})([ ._-]|$)|[ ._-]({_MASK_WORDS})$", re.I)
_IMAGE_WORD_PATTERN = re.compile(rf"^({_IMAGE_WORDS})([ ._-]|$)|[ ._-]({_IMAGE_WORDS}|0000)$", re.I)
_BIDS_SUBJECT_PATTERN = re.compile(r"\bsub-[a-z0-9]+", re.IGNORECASE)
# dcm2niix writes resampled copies of a scan under these suffixes.
_DERIVED_SUFFIX_PATTERN = re.compile(r"(_(Tilt|Eq|Crop)(_[0-9]+)?)+$", re.IGNORECASE)
_MILLIMETRES_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_MAX_MASK_OFFSET_MM = 0.1
_MAX_EXTRA_BYTES = 2**26  # Before the voxels, and after them.
_GRID_REMEDY = "Save the mask on the scan's own grid, with the scan's header."
_CONVERSION_REMEDY = "Convert it again from the DICOM files, with dcm2niix for example."
_ORPHAN_MASK = InvalidScanError("a mask with no scan of the same name", "Name it after its scan.")
_IDENTITY_AFFINE_WARNING = (
    "Its affine is the identity, so its voxel size, left and right are unknown. "
    + _CONVERSION_REMEDY
)


@dataclass(frozen=True, kw_only=True)
class NiftiSource(VolumeSource):
    """A scan in one NIfTI file."""

    path: Path

    @override
    def list_files(self) -> list[Path]:
        return [self.path, *(mask.path for mask in self.mask_files)]

    @override
    def read_voxels(self) -> NDArray[np.int16]:
        stored, slope, intercept = _read_stored_values(self.path, self.geometry)
        voxels = np.empty(stored.shape, np.int16)
        for plane, values in zip(voxels, stored, strict=True):
            plane[:] = to_hounsfield(values, slope, intercept)
        return voxels


def find_nifti_scans(root: Path, paths: Sequence[Path], discovered: DiscoveredScans) -> None:
    """Add the scans among the NIfTI files `paths` under `root` to `discovered`, with their masks.

    If `root` is itself a file, it is a scan whatever its name.
    """
    masks: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    scans: dict[Path, list[str]] = {}
    for path in paths:
        parts = NIFTI_SUFFIX.sub("", format_relative_path(root, path)).split("/")
        if path != root and _is_mask(parts):
            masks[_make_pairing_key(parts)].append(path)
        else:
            scans[path] = parts
    sources = []
    for path, parts in scans.items():
        try:
            sources.append(_build_source(path, parts, masks.get(_make_pairing_key(parts), [])))
        except InvalidScanError as error:
            discovered.excluded.append(
                error.to_exclusion("scan", "/".join(_select_id_parts(parts)))
            )
    discovered.sources += _link_derived_copies(sources)
    scan_keys = set(map(_make_pairing_key, scans.values()))
    discovered.excluded += [
        _ORPHAN_MASK.to_exclusion("file", format_relative_path(root, path))
        for key, mask_paths in masks.items()
        for path in mask_paths
        if key not in scan_keys
    ]


def read_geometry(path: Path) -> VolumeGeometry:
    """Return the geometry in the header of the NIfTI file at `path`."""
    with _open_file(path) as (header, _):
        shape = header.get_data_shape()
        (sform, _), (qform, _) = header.get_sform(coded=True), header.get_qform(coded=True)
        scale = _MILLIMETRES_PER_UNIT.get(header.get_xyzt_units()[0], 1.0)
    if len(shape) < 3 or np.prod(shape[3:]) != 1 or min(shape) < 1:
        raise InvalidScanError(
            f"it is not one 3D volume: its shape is {shape}", "Save one scan per file."
        )
    if header.get_data_dtype().kind not in "iuf":
        raise InvalidScanError("it holds colours or complex numbers", "Give the CT itself.")
    if header.get_data_offset() > _MAX_EXTRA_BYTES:
        raise InvalidScanError(f"its header is over {_MAX_EXTRA_BYTES:,} bytes", RECOPY_REMEDY)
    affines = [affine for affine in (sform, qform) if affine is not None]
    if not affines:
        raise InvalidScanError(
            "its header has no orientation, so left and right are unknown", _CONVERSION_REMEDY
        )
    if max(shape) > MAX_SIDE:  # The geometry allocates per slice, and NIfTI-2 has no limit.
        check_size(*sorted(shape[:3]))
    scaling = np.diag([scale, scale, scale, 1])
    geometry, *others = (build_geometry(shape[:3], scaling @ affine) for affine in affines)
    if any(not np.array_equal(geometry.reorientation, other.reorientation) for other in others):
        raise InvalidScanError(
            "its sform and its qform give different orientations", "Correct or clear the wrong one."
        )
    check_size(*geometry.canonical_shape)
    return geometry


def _build_source(path: Path, parts: Sequence[str], mask_paths: Sequence[Path]) -> NiftiSource:
    geometry, warnings = read_geometry(path), tuple[str, ...]()
    # An array that was saved without its header. ITK also negates the first two axes.
    if np.array_equal(np.abs(geometry.affine), np.eye(4)):
        if geometry.shape[0] != geometry.shape[1] and geometry.shape[2] in geometry.shape[:2]:
            raise InvalidScanError(
                f"its affine is the identity and its shape is {geometry.shape}, so its orientation "
                "is unknown",
                _CONVERSION_REMEDY,
            )
        geometry, warnings = replace(geometry, slice_thicknesses=None), (_IDENTITY_AFFINE_WARNING,)
    id_parts, subject = _select_id_parts(parts), _BIDS_SUBJECT_PATTERN.search("/".join(parts))
    aliases = (
        *id_parts,
        path.name,
        _IMAGE_WORD_PATTERN.sub("", id_parts[-1]),
        "/".join(parts),
        "/".join([*parts[:-1], path.name]),
    )
    return NiftiSource(
        id="/".join(id_parts),
        patient=subject[0] if subject else id_parts[0],
        aliases=frozenset(map(normalize_id, aliases)),
        slice_numbers=range(1, geometry.canonical_shape[0] + 1),
        file_slice_numbers=[index + 1 for index in geometry.file_indices],
        geometry=geometry,
        path=path,
        mask_files=tuple(MaskFile(mask_path, _read_mask) for mask_path in mask_paths),
        warnings=warnings,
    )


def _link_derived_copies(sources: Sequence[NiftiSource]) -> list[NiftiSource]:
    """Give `a`, `a_Tilt_1` and `a_Tilt_Eq_1` one patient, which a sheet cannot separate."""
    originals = [_DERIVED_SUFFIX_PATTERN.sub("", source.patient) for source in sources]
    patients: dict[str, set[str]] = defaultdict(set)
    for original, source in zip(originals, sources, strict=True):
        patients[original].add(source.patient)
    return [
        replace(source, patient=original, has_patient_id=True)
        if len(patients[original]) > 1
        else source
        for original, source in zip(originals, sources, strict=True)
    ]


def _read_mask(path: Path, scan_geometry: VolumeGeometry) -> LabelMap:
    geometry = read_geometry(path)
    if geometry.canonical_shape != scan_geometry.canonical_shape:
        mask_size, scan_size = (
            " × ".join(map(str, item.canonical_shape)) for item in (geometry, scan_geometry)
        )
        raise InvalidScanError(f"it has {mask_size} voxels, and the scan {scan_size}", _GRID_REMEDY)
    offset_mm = np.abs(_locate_corners(geometry) - _locate_corners(scan_geometry)).max()
    if offset_mm > _MAX_MASK_OFFSET_MM:
        raise InvalidScanError(
            f"its header puts it up to {offset_mm:.1f} mm from the scan", _GRID_REMEDY
        )
    stored, slope, intercept = _read_stored_values(path, geometry)
    mask = np.empty(stored.shape, np.uint16)
    for plane, stored_plane in zip(mask, stored, strict=True):
        values = stored_plane if (slope, intercept) == (1, 0) else stored_plane * slope + intercept
        plane[:] = values if values.dtype.kind in "iu" else np.nan_to_num(values).round()
        if not (np.array_equal(plane, values) or np.allclose(plane, values, atol=0.01)):
            raise InvalidScanError("its values are not non-negative integers", "Threshold it.")
    return LabelMap(mask)


def _read_stored_values(path: Path, geometry: VolumeGeometry) -> tuple[NDArray[Any], float, float]:
    """Return the unscaled voxels in canonical order, their slope and their intercept."""
    with _open_file(path) as (header, file):
        proxy: Any = ArrayProxy(file, header, mmap=False)
        stored = proxy.get_unscaled().reshape(geometry.shape, order="F")
        # gzip verifies its CRC only at the end of the stream, which nibabel does not reach.
        if sum(len(file.read(2**16)) for _ in range(_MAX_EXTRA_BYTES // 2**16)) == _MAX_EXTRA_BYTES:
            raise OverflowError
    return geometry.to_canonical_order(stored), float(proxy.slope), float(proxy.inter)


@contextmanager
def _open_file(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the header and the file. Header extensions are skipped, because they can be huge."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            start = file.read(nibabel.Nifti2Header.sizeof_hdr)
            is_version_1 = nibabel.Nifti1Header.may_contain_header(start)
            header_class: Any = nibabel.Nifti1Header if is_version_1 else nibabel.Nifti2Header
            if not header_class.may_contain_header(start):
                raise ImageFileError
            yield header_class(start[: header_class.sizeof_hdr]), file
    except Exception as error:  # nibabel, gzip and zlib raise unrelated types.
        raise InvalidScanError(
            f"'{path.name}' is truncated, corrupt or not NIfTI ({type(error).__name__})",
            RECOPY_REMEDY,
        ) from None


def _select_id_parts(parts: Sequence[str]) -> Sequence[str]:
    """Drop the path components, such as `images`, that do not identify the scan."""
    specific = [
        part
        for part in parts
        if _IMAGE_WORD_PATTERN.sub("", part) and not MASK_WORD_PATTERN.search(part)
    ]
    return specific or parts[-1:]


def _is_mask(parts: Sequence[str]) -> bool:
    """The deepest conclusive component decides, because BHSD has label_192/images."""
    for part in reversed(parts):
        if MASK_WORD_PATTERN.search(part):
            return True
        if not _IMAGE_WORD_PATTERN.sub("", part):
            return False
    return False


def _make_pairing_key(parts: Sequence[str]) -> tuple[str, ...]:
    stems = (_IMAGE_WORD_PATTERN.sub("", MASK_WORD_PATTERN.sub("", part)) for part in parts)
    return tuple(normalize_id(stem) for stem in stems if stem)


def _locate_corners(geometry: VolumeGeometry) -> FloatArray:
    """Return the positions of the eight corner voxels, in canonical order."""
    indices = np.meshgrid(*([0, length - 1] for length in geometry.shape), indexing="ij")
    positions = np.stack([*indices, np.ones((2, 2, 2))], axis=-1) @ geometry.affine.T
    return geometry.to_canonical_order(positions)
