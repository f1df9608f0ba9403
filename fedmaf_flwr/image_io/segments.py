"""Named segments, as DICOM SEG and 3D Slicer store them: selection, and resampling to a scan."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from fedmaf_flwr.errors import format_truncated_list
from fedmaf_flwr.image_io.diagnoses import SUBTYPE_SYNONYMS
from fedmaf_flwr.image_io.source import InvalidScanError
from fedmaf_flwr.image_io.volume import LabelMap
from fedmaf_flwr.scans.geometry import FloatArray, VolumeGeometry
from fedmaf_flwr.text import escape_text

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
REDRAW_REMEDY = "Draw the mask on the series that is used, which `fedmaf check` names."

_HAEMORRHAGE_PATTERN = re.compile(r"h(a?e|ä|é)m(orr|at)|emorrag|bleed|blood|blutung|clot|\bich\b")
_NOT_HAEMORRHAGE_PATTERN = re.compile(r"[oö]?edem|ödem|\bperi|\bphe\b|\b(no|non|not)\b|vessel")
_DEFAULT_NAME_PATTERN = re.compile(r"(seg(ment(ation)?)?|label|roi|mask|lesion|region)? ?[0-9]*")


class LabelMapBuilder:
    """Accumulates the haemorrhage segments of one mask file on a scan's grid."""

    def __init__(self, geometry: VolumeGeometry, segment_names: Mapping[int, str]) -> None:
        """Select the segments among `segment_names` (by number) for a scan with `geometry`."""
        self._geometry = geometry
        self._values = np.zeros(geometry.canonical_shape, np.uint16)
        self._subtypes: dict[int, str] = {}
        self._ignored_names: list[str] = []
        self.segment_numbers: list[int] = []
        for number, name in segment_names.items():
            words = re.findall(r"[^\W_]+", name.casefold())
            text = " ".join(words)
            subtypes = {SUBTYPE_SYNONYMS[word] for word in words if word in SUBTYPE_SYNONYMS}
            is_haemorrhage = subtypes or _HAEMORRHAGE_PATTERN.search(text)
            if _NOT_HAEMORRHAGE_PATTERN.search(text) or not (
                is_haemorrhage or _DEFAULT_NAME_PATTERN.fullmatch(text)
            ):
                self._ignored_names.append(f"'{escape_text(name)}'")
                continue
            self.segment_numbers.append(number)
            if len(subtypes) == 1:
                self._subtypes[number] = subtypes.pop()
        if self._ignored_names and not self.segment_numbers:
            raise InvalidScanError(
                "none of its segments is a haemorrhage: "
                f"{format_truncated_list(self._ignored_names)}",
                "Name the segment haemorrhage, or after its subtype.",
            )

    def add_block(self, block: NDArray[Any], affine: FloatArray, indices: Iterable[int]) -> None:
        """Resample `block` (segment numbers; voxel-to-RAS `affine`) onto the slices `indices`."""
        for index in indices:
            transform = np.linalg.inv(affine) @ self._geometry.compute_slice_affine(index)
            (plane,) = ndimage.affine_transform(
                block,
                transform,
                output_shape=(1, *self._values.shape[1:]),
                order=0,
                mode="grid-constant",
            )
            np.copyto(self._values[index], plane, where=plane > 0)

    def build_label_map(self) -> LabelMap:
        """Return the accumulated mask, with a warning if segments were ignored."""
        names = format_truncated_list(self._ignored_names)
        warning = f"Its mask's segments {names} are not named as a haemorrhage, and are ignored."
        return LabelMap(self._values, self._subtypes, (warning,) if self._ignored_names else ())
