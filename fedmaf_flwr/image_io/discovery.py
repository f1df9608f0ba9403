"""Detection of a data directory's layout, and dispatch of its files to the format readers."""

from collections import Counter, defaultdict
from pathlib import Path

from fedmaf_flwr.errors import InputError
from fedmaf_flwr.image_io import ct_ich
from fedmaf_flwr.image_io.directories import find_child, format_relative_path, list_files
from fedmaf_flwr.image_io.image_cohort import WINDOW_SHEET_NAME, find_image_scans
from fedmaf_flwr.image_io.label_sheet import IMAGE_SUFFIXES, find_label_sheet
from fedmaf_flwr.image_io.scan_index import ScanIndex
from fedmaf_flwr.image_io.source import DiscoveredScans, InvalidScanError
from fedmaf_flwr.scans.identifiers import normalize_id

_FILE_KINDS = {
    "nifti": (".nii", ".nii.gz"),
    "nrrd": (".seg.nrrd",),
    "image": IMAGE_SUFFIXES,
    "sheet": (".csv", ".tsv", ".xlsx", ".xls"),
}
_UNUSED_SHEET = InvalidScanError(
    "a sheet that was not selected", "If it has the labels, name it in --labels."
)
_DUPLICATE_ID = InvalidScanError("another scan has the same name", "Keep only one, or rename it.")


def find_scans(
    path: Path, sheet_path: Path | None = None, index: ScanIndex | None = None
) -> DiscoveredScans:
    """Find the scans at `path`, reusing what `index` holds for unchanged files.

    `sheet_path` overrides any label sheet that comes with the scans.
    """
    if not path.exists():
        raise InputError(f"'{path}' does not exist. Check the path.")
    index = index or ScanIndex()
    if discovered := ct_ich.find_jpeg_release(path, sheet_path):
        discovered.index = index
    else:
        discovered = _find_any_format(path, sheet_path, index)
    ct_ich.add_demographics(discovered, path)
    return discovered


def _find_any_format(root: Path, sheet_path: Path | None, index: ScanIndex) -> DiscoveredScans:
    release_sheet = find_child(root, ct_ich.NIFTI_RELEASE_SHEET_NAME)
    discovered = DiscoveredScans(
        "DICOM", sheet_path=sheet_path or release_sheet or find_label_sheet(root), index=index
    )
    files: dict[str, list[Path]] = defaultdict(list)
    for path in list_files(root, discovered.excluded) if root.is_dir() else [root]:
        kind = _classify_file(path.name.lower())
        files["dicom" if kind == "sheet" and path == root else kind].append(path)
    _find_sources(root, files, discovered)
    if release_sheet:
        ct_ich.mark_nifti_release(discovered)

    used_sheets = {path.resolve() for path in (discovered.sheet_path, release_sheet) if path}
    discovered.excluded += [
        _UNUSED_SHEET.to_exclusion("file", name)
        for path in files["sheet"]
        if (name := format_relative_path(root, path)).lower()
        not in (ct_ich.DEMOGRAPHICS_SHEET_NAME, WINDOW_SHEET_NAME)
        and path.resolve() not in used_sheets
    ]
    _exclude_duplicate_ids(discovered)
    return discovered


def _classify_file(name: str) -> str:
    """DICOM files can have any name, so every unrecognised file is tried as DICOM."""
    return next(
        (kind for kind, suffixes in _FILE_KINDS.items() if name.endswith(suffixes)), "dicom"
    )


def _find_sources(root: Path, files: dict[str, list[Path]], discovered: DiscoveredScans) -> None:
    # The imports are local because pydicom and nibabel are slow to load, and often not needed.
    format_names = []
    if files["dicom"]:
        from fedmaf_flwr.image_io.dicom.discovery import find_dicom_scans

        find_dicom_scans(root, files["dicom"], discovered)
        format_names += ["DICOM"] if discovered.sources else []
    if files["nifti"]:
        from fedmaf_flwr.image_io.nifti import find_nifti_scans

        find_nifti_scans(root, files["nifti"], discovered)
        format_names.append("NIfTI")
    if files["nrrd"]:
        from fedmaf_flwr.image_io.slicer_masks import attach_slicer_masks

        attach_slicer_masks(root, files["nrrd"], discovered)
    if files["image"]:
        volume_count = len(discovered.sources)
        find_image_scans(root, files["image"], discovered)
        if len(discovered.sources) > volume_count or not format_names:
            format_names.append("PNG or JPEG")
    discovered.name = " and ".join(format_names) or discovered.name


def _exclude_duplicate_ids(discovered: DiscoveredScans) -> None:
    id_counts = Counter(normalize_id(source.id) for source in discovered.sources)
    sources, discovered.sources = discovered.sources, []
    for source in sources:
        if id_counts[normalize_id(source.id)] == 1:
            discovered.sources.append(source)
        else:
            slice_count = len(source.slice_numbers)
            discovered.excluded.append(_DUPLICATE_ID.to_exclusion("scan", source.id, slice_count))
