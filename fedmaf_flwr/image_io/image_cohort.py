"""Discovery of image cohorts: PNG or JPEG slices whose windows are given by a sheet."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmaf_flwr.errors import InputError, format_truncated_list
from fedmaf_flwr.image_io.directories import find_child, format_relative_path
from fedmaf_flwr.image_io.label_sheet import (
    LabelEntry,
    find_label_sheet,
    read_entries_with_columns,
)
from fedmaf_flwr.image_io.source import DiscoveredScans, InvalidScanError
from fedmaf_flwr.image_io.spreadsheet import Row, read_sheet
from fedmaf_flwr.image_io.windowed_images import (
    DisplayWindow,
    HuRange,
    WindowedImageSource,
    check_window,
    compute_common_hu_range,
)
from fedmaf_flwr.scans.identifiers import normalize_id
from fedmaf_flwr.text import escape_text

WINDOW_SHEET_NAME = "window.csv"

_WINDOW_COLUMNS = {
    "window level": ("window center", "window centre", "wl", "wc", "window level hu"),
    "window width": ("width hu", "ww", "window width hu"),
}
_MAX_ANCESTOR_DEPTH = 2
_MAX_PATH_COMPONENTS = 5
_NUMBERED_NAME_PATTERN = re.compile(r"(.*?)([0-9]{1,9})(\D*)")
_NO_WINDOW = InvalidScanError(
    "an image whose CT window is unknown",
    "If it is a slice, add window_level and window_width columns to the label sheet, or put "
    f"them in a {WINDOW_SHEET_NAME} of one row.",
)
_NO_ROW = InvalidScanError("it has no row in the label sheet", "Add one.")


@dataclass(frozen=True)
class _Image:
    path: Path
    window: DisplayWindow
    number: int | None  # From the sheet or the file name.
    patient: str = ""  # From the sheet.


def find_image_scans(root: Path, paths: Sequence[Path], discovered: DiscoveredScans) -> None:
    """Group the image files `paths` under `root` into scans, and add them to `discovered`."""
    default_window = _read_default_window(root)
    entries = _read_entries(root, discovered.sheet_path)
    windows = _assign_windows(entries, default_window, discovered.notes)
    all_windows = [window for window in (*windows.values(), default_window) if window]
    index = _EntryIndex(entries, paths)
    file_entries = {path: entry for path in paths if (entry := index.find_file_entry(path))}
    file_numbers = {} if file_entries else _parse_slice_numbers(paths)

    groups: dict[tuple[str, Path], list[_Image]] = defaultdict(list)
    for path in paths:
        name, number = format_relative_path(root, path), file_numbers.get(path)
        entry = file_entries.get(path) or index.find_directory_entry(path, number)
        window = windows[entry.row.line] if entry else default_window
        if all_windows and file_entries and path not in file_entries:
            discovered.excluded.append(_NO_ROW.to_exclusion("slice", name, 1))
        elif window is None:
            error = _NO_ROW if all_windows else _NO_WINDOW
            discovered.excluded.append(error.to_exclusion("file", name))
        elif entry and file_entries and entry.number is not None:
            scan_name = entry.scan or entry.patient or format_relative_path(root, path.parent)
            groups[scan_name, path.parent].append(_Image(path, window, entry.number, entry.patient))
        elif number is not None:
            scan_name = format_relative_path(root, path.parent)
            groups[scan_name, path.parent].append(_Image(path, window, number))
        else:
            patient = entry.patient if entry else ""
            groups[name.removesuffix(path.suffix), path].append(_Image(path, window, None, patient))

    hu_range = compute_common_hu_range(all_windows if groups else [])
    if hu_range and len({window.known_hu_range for window in all_windows}) > 1:
        discovered.notes.append(
            "The images have different windows, so all are reduced to the range that every window "
            "keeps: {:g} to {:g} HU.".format(*hu_range)
        )
    name_counts = Counter(name for name, _ in groups)
    for (name, location), images in groups.items():
        scan_id = name if name_counts[name] == 1 else format_relative_path(root, location)
        try:
            discovered.sources.append(
                _build_source(scan_id, images, hu_range, is_listed=bool(file_entries))
            )
        except InvalidScanError as error:
            discovered.excluded.append(error.to_exclusion("scan", scan_id, len(images)))


def _build_source(
    scan_id: str, images: list[_Image], hu_range: HuRange | None, *, is_listed: bool
) -> WindowedImageSource:
    """`is_listed` means that the slice numbers are from the sheet, not from the file names."""
    for image in images:
        check_window(image.window)
    assert hu_range is not None
    images.sort(key=lambda image: image.number or 0)
    file_numbers = [1 if image.number is None else image.number for image in images]
    if len(set(file_numbers)) < len(images):
        raise InvalidScanError(
            "two of its images have the same slice number",
            "If they are of different scans, add a scan column to the sheet.",
        )
    shift = 1 if file_numbers[0] == 0 else 0 if is_listed else 1 - file_numbers[0]
    numbers = [number + shift for number in file_numbers]
    first = images[0]
    location = first.path if first.number is None else first.path.parent
    return WindowedImageSource(
        id=scan_id,
        patient=first.patient or (scan_id if first.number is None else scan_id.partition("/")[0]),
        has_patient_id=bool(first.patient),
        slice_numbers=numbers,
        file_slice_numbers=file_numbers,
        has_positional_numbers=False,
        aliases=frozenset(_list_path_keys(location)),
        slice_aliases={
            key: number
            for image, number in zip(images, numbers, strict=True)
            for key in _list_path_keys(image.path)
        },
        paths=tuple(image.path for image in images),
        windows=tuple(image.window for image in images),
        known_hu_range=hu_range,
    )


class _EntryIndex:
    """Finds the sheet row of an image, by the image's path or by its directory."""

    def __init__(self, entries: Sequence[LabelEntry], paths: Sequence[Path]) -> None:
        self._key_counts = Counter(key for path in paths for key in _list_path_keys(path))
        self._by_file: dict[str, LabelEntry] = {}
        self._by_directory: dict[tuple[str, int | None], LabelEntry] = {}
        for entry in entries:
            owner = entry.scan or entry.patient
            for name in (f"{owner}/{entry.image}", entry.image) if entry.image else ():
                self._by_file.setdefault(normalize_id(name), entry)
            if not entry.image:
                self._by_directory.setdefault((normalize_id(owner), entry.number), entry)
                self._by_directory.setdefault((normalize_id(owner), None), entry)
        # Ids that are not directories can be file names without their suffix.
        directory_keys = {
            key for parent in {path.parent for path in paths} for key in _list_path_keys(parent)
        }
        if not any(key in directory_keys for key, _ in self._by_directory):
            self._by_file |= {key: entry for (key, _), entry in self._by_directory.items()}

    def find_file_entry(self, path: Path) -> LabelEntry | None:
        """Return the row that names the image at `path` and no other image."""
        keys = (key for key in _list_path_keys(path) if self._key_counts[key] == 1)
        return next(filter(None, map(self._by_file.get, keys)), None)

    def find_directory_entry(self, path: Path, number: int | None) -> LabelEntry | None:
        """Return the row for the directory of `path`, preferring that of slice `number`."""
        keys = [(key, slot) for key in _list_path_keys(path.parent) for slot in (number, None)]
        return next(filter(None, map(self._by_directory.get, keys)), None)


def _list_path_keys(path: Path) -> list[str]:
    """Return the normalised names that a sheet can give `path`, the most specific first."""
    parts = path.absolute().parts[1:]
    names = [path.absolute().as_posix()]
    names += ["/".join(parts[-count:]) for count in range(_MAX_PATH_COMPONENTS, 0, -1)]
    names += [name.removesuffix(path.suffix) for name in names]
    return list(dict.fromkeys(map(normalize_id, names)))


def _parse_slice_numbers(paths: Sequence[Path]) -> dict[Path, int]:
    """Return the slice numbers in directories whose file names differ only in one number."""
    directories: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        directories[path.parent].append(path)
    numbers: dict[Path, int] = {}
    for siblings in directories.values():
        matches = [_NUMBERED_NAME_PATTERN.fullmatch(path.stem) for path in siblings]
        templates = {match and (match[1], match[3]) for match in matches}
        if len(siblings) > 1 and len(templates) == 1:
            pairs = zip(siblings, matches, strict=True)
            numbers |= {path: int(match[2]) for path, match in pairs if match}
    return numbers


def _list_sheet_directories(root: Path) -> Iterator[Path]:
    """One scan or image of a cohort is read with the cohort's windows, so parents are searched."""
    yield root
    parents = root.absolute().parents[:_MAX_ANCESTOR_DEPTH]
    yield from (parent for parent in parents if os.access(parent, os.R_OK))


def _read_default_window(root: Path) -> DisplayWindow | None:
    paths = (find_child(parent, WINDOW_SHEET_NAME) for parent in _list_sheet_directories(root))
    if not (path := next(filter(None, paths), None)):
        return None
    rows = read_sheet(path, _WINDOW_COLUMNS, required={"window_width": ["window width"]})
    if len(rows) != 1:
        raise InputError(
            f"'{path}' has {len(rows)} rows below its header. Give it one, or put each image's "
            "window in the label sheet."
        )
    return DisplayWindow(
        _parse_optional(rows[0], "window level"), rows[0].parse_number("window width")
    )


def _read_entries(root: Path, sheet_path: Path | None) -> list[LabelEntry]:
    if sheet_path:
        return read_entries_with_columns(sheet_path, _WINDOW_COLUMNS)
    for directory in _list_sheet_directories(root):
        try:
            if path := find_label_sheet(directory):
                return read_entries_with_columns(path, _WINDOW_COLUMNS)
        except InputError:  # A sheet outside the data directory can be about anything.
            continue
    return []


def _assign_windows(
    entries: Sequence[LabelEntry], default: DisplayWindow | None, notes: list[str]
) -> dict[int, DisplayWindow | None]:
    """Return each entry's window by line number, and add what was assumed to `notes`."""
    widths = [_parse_optional(entry.row, "window width") for entry in entries]
    common_width = next((width for width, _ in Counter(filter(None, widths)).most_common(1)), None)
    windows: dict[int, DisplayWindow | None] = {}
    no_width, no_level = [], []
    for entry, width in zip(entries, widths, strict=True):
        level = _parse_optional(entry.row, "window level")
        name = escape_text(entry.image or entry.scan or entry.patient)
        window = None
        if width is not None:
            uses_default = level is None and default and default.width == width
            window = default if uses_default else DisplayWindow(level, width)
        elif default:
            window = DisplayWindow(default.level if level is None else level, default.width)
        elif common_width:
            window = DisplayWindow(level, common_width)
            no_width.append(name)
        if window and window.level is None:
            no_level.append(name)
        windows[entry.row.line] = window
    if no_width:
        notes.append(
            f"No window_width for {format_truncated_list(no_width, 3)}. "
            f"The sheet's most frequent width, {common_width:g}, is assumed."
        )
    if no_level:
        notes.append(
            f"No window_level for {format_truncated_list(no_level, 3)}. "
            "It is estimated from each scan's dominant tissue."
        )
    return windows


def _parse_optional(row: Row, column: str) -> float | None:
    return None if column not in row.cells or row.is_missing(column) else row.parse_number(column)
