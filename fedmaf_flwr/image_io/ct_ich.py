"""PhysioNet's CT-ICH: the JPEG layout of version 1.0.0, and the sheets of both versions."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, override

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io.directories import find_child, list_directory
from fedmaf_flwr.image_io.label_matching import match_entries, merge_demographics
from fedmaf_flwr.image_io.label_sheet import read_demographics
from fedmaf_flwr.image_io.raster import check_equal_shapes, decode_image, read_image_bytes
from fedmaf_flwr.image_io.source import (
    DiscoveredScans,
    InvalidScanError,
    ScanSource,
    ScanSummary,
    check_mask_alignment,
    check_size,
)
from fedmaf_flwr.scans.cohort import Pixels
from fedmaf_flwr.scans.duplicates import compute_signature
from fedmaf_flwr.scans.identifiers import make_natural_sort_key, normalize_id

DEMOGRAPHICS_SHEET_NAME = "patient_demographics.csv"
NIFTI_RELEASE_SHEET_NAME = "hemorrhage_diagnosis_raw_ct.csv"

_CREDIT = (
    "Hssayeni, Croock, Al-Ani, Al-khafaji and Yahya: Computed Tomography Images for Intracranial "
    "Hemorrhage Detection and Segmentation, PhysioNet, {}."
)
_WINDOW_DIRECTORIES = ("brain", "bone")
_SIGNATURE_SIDE = 320
_SLICE_NAME_PATTERN = re.compile(r"([0-9]+)(_HGE_Seg)?\.jpe?g", re.IGNORECASE)
_UNKNOWN_FILE = InvalidScanError(
    "not a slice or a mask", "If it is one, name it N.jpg or N_HGE_Seg.jpg."
)
_NOT_A_DIRECTORY = InvalidScanError("not a patient directory", "If it is an archive, unpack it.")
_NO_SLICES = InvalidScanError(
    "it has no slice in both windows", "Each slice needs brain/N.jpg and bone/N.jpg."
)

SliceFiles = dict[str, Path]  # Keys: brain, bone and optionally mask.


@dataclass(frozen=True, kw_only=True)
class CtIchSource(ScanSource):
    """One patient directory of CT-ICH 1.0.0. Only positive slices have a mask file."""

    files: dict[int, SliceFiles]  # By slice number.

    @override
    def list_files(self) -> list[Path]:
        return [path for files in self.files.values() for path in files.values()]

    @override
    def summarize_content(self) -> ScanSummary:
        image_digest, mask_digest = hashlib.sha256(), hashlib.sha256()
        for number, files in self.files.items():
            for kind, path in sorted(files.items()):
                digest = mask_digest if kind == "mask" else image_digest
                digest.update(f"{number} {kind}".encode() + read_image_bytes(path))
        slices = self.files.values()
        brain = (decode_image(files["brain"], min_side=_SIGNATURE_SIDE) for files in slices)
        return ScanSummary(
            compute_signature(image_digest.hexdigest(), brain),
            mask_values=[
                frozenset([1] if "mask" in files and _decode_mask(files["mask"]).any() else [])
                for files in slices
            ],
            mask_digest=mask_digest.hexdigest(),
            unmasked_slices=frozenset(
                number for number, files in self.files.items() if "mask" not in files
            ),
        )

    @override
    def load_pixels(self) -> Pixels:
        slices = list(self.files.values())
        first_path = slices[0]["brain"]
        shape = decode_image(first_path).shape
        check_size(len(slices), *shape)
        windows = np.empty((len(slices), 2, *shape), np.uint8)
        masks = np.zeros((len(slices), *shape), np.bool_)
        for index, files in enumerate(slices):
            planes = {"brain": windows[index, 0], "bone": windows[index, 1], "mask": masks[index]}
            for kind, path in files.items():
                image = _decode_mask(path) if kind == "mask" else decode_image(path)
                check_equal_shapes([first_path, path], [shape, image.shape])
                planes[kind][:] = image
        return Pixels(windows, masks)

    @override
    def inspect_pixels(self) -> list[str]:
        pixels = self.load_pixels()
        warnings = check_mask_alignment(pixels.windows[:, 0][pixels.masks])
        if offset := _estimate_window_offset(pixels.windows):
            warnings.append(
                f"Its windows are misaligned: brain n matches bone n {'+' if offset > 0 else '−'} "
                f"{abs(offset)}. They are still paired by number."
            )
        return warnings

    @property
    def has_masks(self) -> bool:
        return any("mask" in files for files in self.files.values())

    @override
    def drop_masks(self) -> Self:
        window_files = {
            number: {kind: files[kind] for kind in _WINDOW_DIRECTORIES}
            for number, files in self.files.items()
        }
        return replace(self, files=window_files)


def find_jpeg_release(path: Path, sheet_path: Path | None) -> DiscoveredScans | None:
    """Find the scans if `path` is CT-ICH 1.0.0, its Patients_CT or one patient's directory.

    `sheet_path` overrides the release's label sheet. Returns None for any other layout.
    """
    discovered = DiscoveredScans(
        "CT-ICH 1.0.0",
        sheet_path=sheet_path,
        credit=_CREDIT.format("doi:10.13026/w8q8-ky94, CC BY 4.0"),
        is_ct_ich=True,
    )
    if patients_directory := find_child(path, "Patients_CT"):
        discovered.sheet_path = sheet_path or find_child(path, "hemorrhage_diagnosis.csv")
        _add_patients(patients_directory, discovered)
    elif _is_patient_directory(path):
        _add_patient(path, discovered)
    elif path.name.casefold() == "patients_ct":
        _add_patients(path, discovered)
    else:
        return None
    return discovered


def mark_nifti_release(discovered: DiscoveredScans) -> None:
    """Record that the NIfTI scans in `discovered` are CT-ICH 1.3.1."""
    discovered.name, discovered.credit = "CT-ICH 1.3.1", _CREDIT.format("version 1.3.1")
    discovered.is_ct_ich = True


def add_demographics(discovered: DiscoveredScans, path: Path) -> None:
    """Add age and sex to `discovered` from the release's sheet, up to two levels above `path`."""
    directories = [path]
    for depth, directory in enumerate((path, path.parent)):
        if directory.name.casefold() in ("patients_ct", "ct_scans"):
            directories.append(path.absolute().parents[depth])
    sheet_paths = (find_child(directory, DEMOGRAPHICS_SHEET_NAME) for directory in directories)
    if sheet_path := next(filter(None, sheet_paths), None):
        entries = read_demographics(sheet_path, "CT-ICH demographics")
        by_scan = match_entries(entries, discovered.sources).by_scan
        for index, source in enumerate(discovered.sources):
            demographics = source.demographics.fill_from(
                merge_demographics(by_scan.get(source.id, []))
            )
            discovered.sources[index] = replace(source, demographics=demographics)


def _is_patient_directory(path: Path) -> bool:
    directories = (find_child(path, name) for name in _WINDOW_DIRECTORIES)
    return any(directory and any(directory.glob("*.[jJ][pP]*[gG]")) for directory in directories)


def _add_patients(parent: Path, discovered: DiscoveredScans) -> None:
    directories: dict[str, Path] = {}
    for path in list_directory(parent):
        if not path.is_dir():
            discovered.excluded.append(_NOT_A_DIRECTORY.to_exclusion("file", path.name))
        elif (other := directories.setdefault(normalize_id(path.name), path)) != path:
            raise InputError(f"'{other}' and '{path}' name the same patient. Keep only one.")
    for patient in sorted(directories, key=make_natural_sort_key):
        _add_patient(directories[patient], discovered)


def _add_patient(directory: Path, discovered: DiscoveredScans) -> None:
    complete_slices, excluded_slices = {}, []
    for number, files in sorted(_list_slice_files(directory, discovered).items()):
        missing = [f"no {kind}/{number}.jpg" for kind in _WINDOW_DIRECTORIES if kind not in files]
        if missing:
            error = InvalidScanError(" and ".join(missing), "Add the image, if it exists.")
            item = f"{directory.name}, slice {number}"
            excluded_slices.append(error.to_exclusion("slice", item, 1))
        else:
            complete_slices[number] = files
    discovered.excluded += excluded_slices
    if not complete_slices:
        discovered.excluded.append(_NO_SLICES.to_exclusion("scan", directory.name))
        return
    discovered.sources.append(
        CtIchSource(
            id=directory.name,
            patient=directory.name,
            slice_numbers=list(complete_slices),
            file_slice_numbers=list(complete_slices),
            files=complete_slices,
            excluded_slices=tuple(excluded_slices),
        )
    )


def _list_slice_files(directory: Path, discovered: DiscoveredScans) -> dict[int, SliceFiles]:
    slices: dict[int, SliceFiles] = defaultdict(dict)
    for child in list_directory(directory):
        is_window = child.name.casefold() in _WINDOW_DIRECTORIES and child.is_dir()
        for path in list_directory(child) if is_window else [child]:
            if not (is_window and (match := _SLICE_NAME_PATTERN.fullmatch(path.name))):
                item = path.relative_to(directory.parent).as_posix()
                discovered.excluded.append(_UNKNOWN_FILE.to_exclusion("file", item))
                continue
            kind = "mask" if match[2] else child.name.casefold()
            if (other := slices[int(match[1])].setdefault(kind, path)) != path:
                raise InputError(f"'{other}' and '{path}' name the same slice. Keep only one.")
    return slices


def _estimate_window_offset(windows: NDArray[np.uint8]) -> int:
    """Return the slice offset of the skull in the bone window from that in the brain window."""
    brain, bone = windows[:, 0, ::4, ::4] > 245, windows[:, 1, ::4, ::4] > 80  # Both about 100 HU.
    slice_count, max_offset = len(windows), min(4, len(windows) // 2)

    def measure_mismatch(offset: int) -> float:
        indices = np.arange(max(0, -offset), min(slice_count, slice_count - offset))
        return float(np.mean(brain[indices] != bone[indices + offset]))

    best_offset = min(range(-max_offset, max_offset + 1), key=measure_mismatch)
    return best_offset if measure_mismatch(best_offset) < measure_mismatch(0) / 2 else 0


def _decode_mask(path: Path) -> NDArray[np.bool_]:
    return decode_image(path) > 127  # A threshold of 0 would include JPEG ringing.
