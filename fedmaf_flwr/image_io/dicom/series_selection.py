"""Selection of the series in a study that is most suitable as a non-contrast head CT."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedmaf_flwr.image_io.dicom.headers import AXIAL_SERIES_REMEDY, DicomHeader
from fedmaf_flwr.image_io.dicom.pixel_data import decode_frames
from fedmaf_flwr.image_io.dicom.stack import FrameStack, build_stack
from fedmaf_flwr.image_io.source import InvalidScanError
from fedmaf_flwr.scans.coverage import find_widest_cranial_slice
from fedmaf_flwr.scans.identifiers import make_natural_sort_key
from fedmaf_flwr.scans.windows import apply_windows

_IDEAL_STEP_MM, _HEAD_HEIGHT_MM = 5.0, 120.0
_CRANIUM_SAMPLING_MM = 30
_MAX_OVERLAP_MM = 15


@dataclass(frozen=True)
class Series:
    """A stack of axial frames and the files that they come from."""

    headers: list[DicomHeader]
    stack: FrameStack
    title: str
    segmentations: tuple[DicomHeader, ...] = ()

    @cached_property
    def shows_cranium(self) -> bool:
        """Whether a sample of the frames contains a skull. Tags and descriptions are unreliable."""
        sample = self.stack.frames[:: max(1, int(_CRANIUM_SAMPLING_MM / self.stack.step_mm))]
        try:
            brain = apply_windows(np.stack(list(decode_frames(sample))))[:, 0]
        except InvalidScanError:
            return True  # Reported when the scan is read, instead of silently using another series.
        return find_widest_cranial_slice(brain) is not None

    def compute_penalties(self, longest_mm: float) -> dict[str, float]:
        """Return the reasons to prefer another series, by priority, given the `longest_mm` one."""
        header, coverage = self.headers[0], self.stack.length_mm / min(longest_mm, _HEAD_HEIGHT_MM)
        return {
            "it shows no cranium": not self.shows_cranium,
            "it has no segmentation": not self.segmentations,
            "it covers far less of the head": coverage < 0.5,
            "it has contrast": header.has_contrast,
            "it has a bone kernel": header.has_sharp_kernel,
            "it covers less of the head": coverage < 0.85,
            "it is a reformat": header.is_derived,
            "its steps are further from 5 mm": round(abs(self.stack.step_mm - _IDEAL_STEP_MM), 1),
        }


@dataclass
class SeriesSelection:
    """The selected series of a study, if any is usable, and the files that are not used."""

    selected: Series | None = None
    has_alternatives: bool = False
    rejected: list[tuple[list[DicomHeader], InvalidScanError]] = field(default_factory=list)


def select_series(study: Sequence[DicomHeader]) -> SeriesSelection:
    """Group the files of `study` into series, and select the best one."""
    selection, usable = SeriesSelection(), []
    for headers in _group_series(study):
        try:
            usable.append(_build_series(headers))
        except InvalidScanError as error:
            selection.rejected.append((headers, error))
    selection.rejected.sort(key=lambda rejection: -count_frames(rejection[0]))
    segmentations = [header for header in study if header.segmented_series_uids]
    candidates = [_attach_segmentations(series, segmentations) for series in _join_series(usable)]
    selection.has_alternatives = len(candidates) > 1
    if selection.has_alternatives:
        cranial = [series for series in candidates if series.shows_cranium] or candidates
        longest_mm = max(series.stack.length_mm for series in cranial)
        candidates.sort(
            key=lambda series: (
                *series.compute_penalties(longest_mm).values(),
                make_natural_sort_key(series.title),
            )
        )
        best_penalties = candidates[0].compute_penalties(longest_mm)
        for series in candidates[1:]:
            penalties = series.compute_penalties(longest_mm)
            worse = (name for name, value in penalties.items() if value > best_penalties[name])
            reason = (
                f"{candidates[0].title} was chosen instead, since {next(worse, 'it comes later')}"
            )
            not_chosen = InvalidScanError(reason, "To use it, export it alone.")
            selection.rejected.append((series.headers, not_chosen))
    if candidates:
        selected = selection.selected = candidates[0]
        selection.rejected = [
            rejection
            for rejection in selection.rejected
            if rejection[0][0] not in selected.segmentations
        ]
    return selection


def count_frames(headers: Sequence[DicomHeader]) -> int:
    """Return the number of images in the files `headers`."""
    return sum(header.frame_count for header in headers)


def _group_series(study: Sequence[DicomHeader]) -> list[list[DicomHeader]]:
    """Group by series, and separately where one series has several planes or image sizes."""
    # Some anonymisers give every file its own SeriesInstanceUID, or its own SeriesNumber too.
    uid_counts = Counter(header.series_uid for header in study)
    number_counts = Counter(header.series_number for header in study)
    groups: dict[object, list[list[DicomHeader]]] = defaultdict(list)
    for header in study:
        series_key: object = header.series_uid
        if len(header.frames) == 1 and (uid_counts[header.series_uid] == 1 or not series_key):
            number = header.series_number if number_counts[header.series_number] > 1 else ""
            series_key = (number, header.series_description, header.has_sharp_kernel)
        candidates = groups[series_key, header.rejection]
        if group := next((group for group in candidates if _share_grid(group[0], header)), None):
            group.append(header)
        else:
            candidates.append([header])
    return [group for key in sorted(groups, key=str) for group in groups[key]]


def _share_grid(first: DicomHeader, second: DicomHeader) -> bool:
    return not first.frames or first.frames[0].matches_grid(second.frames[0])


def _build_series(headers: list[DicomHeader]) -> Series:
    first = headers[0]
    if first.rejection:
        raise InvalidScanError(*first.rejection)
    frames = [frame for header in headers for frame in header.frames]
    series = Series(headers, build_stack(frames), first.series_title)
    # A head that is ordered together with the spine or the chest inherits their body part.
    if first.other_body_part and not series.shows_cranium:
        raise InvalidScanError(
            f"it is not of the head: its body part is {first.other_body_part}", AXIAL_SERIES_REMEDY
        )
    return series


def _join_series(all_series: list[Series]) -> list[Series]:
    """Join series that each cover part of the head, such as a skull base and a vertex."""
    joined: list[Series] = []
    for upper in sorted(all_series, key=lambda series: float(series.stack.heights[0])):
        for index, lower in enumerate(joined):
            if _is_continuation(lower, upper):
                new_indices = np.flatnonzero(upper.stack.heights > lower.stack.heights[-1] + 0.5)
                frames = [*lower.stack.frames, *upper.stack.frames[new_indices[0] :]]
                try:
                    stack = build_stack(frames)
                except InvalidScanError:
                    continue
                overlap = upper.stack.frames[: new_indices[0]]
                joined[index] = Series(
                    lower.headers + upper.headers,
                    replace(
                        stack,
                        copies=lower.stack.copies + upper.stack.copies,
                        superseded=lower.stack.superseded + upper.stack.superseded + overlap,
                    ),
                    f"{lower.title} and {upper.title}",
                )
                break
        else:
            joined.append(upper)
    return joined


def _is_continuation(lower: Series, upper: Series) -> bool:
    lower_kind, upper_kind = (
        (header.frame_of_reference_uid, header.has_contrast, header.has_sharp_kernel)
        for header in (lower.headers[0], upper.headers[0])
    )
    stacks = lower.stack, upper.stack
    gap_mm = upper.stack.heights[0] - lower.stack.heights[-1]
    return bool(
        lower_kind == upper_kind
        and _share_grid(lower.headers[0], upper.headers[0])
        and all(_MAX_OVERLAP_MM < np.ptp(stack.heights) < _HEAD_HEIGHT_MM for stack in stacks)
        and -_MAX_OVERLAP_MM < gap_mm < 1.9 * max(stack.step_mm for stack in stacks)
        and upper.stack.heights[-1] > lower.stack.heights[-1] + 0.5
    )


def _attach_segmentations(series: Series, segmentations: Sequence[DicomHeader]) -> Series:
    series_uids = {header.series_uid for header in series.headers}
    own = [
        header for header in segmentations if series_uids.intersection(header.segmented_series_uids)
    ]
    return replace(series, segmentations=tuple(own)) if own else series
