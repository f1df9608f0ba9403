"""Synthetic lesions of the five haemorrhage subtypes, each with its typical shape and location.

A lesion narrows toward its ends but stops while it is still large, so that every slice labelled
positive can be recognised in a small image.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmaf_flwr.phantom.anatomy import SKULL_BASE_TOP, VENTRICLE_HEIGHTS, Anatomy
from fedmaf_flwr.phantom.geometry import MEAN_RADIUS_MM, Field, Mask, Section

OEDEMA_HU = 17
OEDEMA_MM = 5.0
MAX_LESION_HEIGHT = 0.88
MIDLINE_SHIFT_MM = {"epidural": 4.0, "subdural": 5.0, "intraparenchymal": 3.0}


@dataclass(frozen=True, kw_only=True)
class Lesion:
    """One haemorrhage."""

    subtype: str
    side: int  # +1 for the image's right, -1 for its left
    heights: tuple[float, float]
    azimuth: float  # radians from the nose
    size_scale: float
    density_hu: float
    phase: float

    @classmethod
    def sample_parameters(cls, subtype: str, side: int, rng: np.random.Generator) -> Self:
        """Sample a lesion of `subtype` on `side` from `rng`."""
        return cls(
            subtype=subtype,
            side=side,
            heights=_sample_heights(subtype, rng),
            azimuth=math.pi / 2 + rng.uniform(-0.65, 0.65),
            size_scale=rng.uniform(0.9, 1.2),
            density_hu=rng.uniform(68, 80),
            phase=rng.uniform(0, math.tau),
        )

    def compute_size(self, height: float) -> float:
        """Return the size at `height` relative to a typical central slice, or 0 outside."""
        low, high = self.heights
        off_centre = (2 * height - low - high) / (high - low)
        return self.size_scale * (1 - 0.28 * off_centre**2) if low <= height <= high else 0.0

    def compute_midline_shift_mm(self, height: float) -> float:
        """Return the brain's displacement toward the image's right at `height`."""
        return -self.side * MIDLINE_SHIFT_MM.get(self.subtype, 0) * self.compute_size(height) ** 2

    def render_blood(
        self, image: Field, section: Section, anatomy: Anatomy, *, available: Mask
    ) -> Mask:
        """Add the lesion to the `available` pixels of `image`, and return its mask.

        `section` and `anatomy` are those from which `image` was rendered.
        """
        available = available & (section.depth > 0)
        if self.subtype == "intraparenchymal":
            oedema = (_compute_clot_distance(self, section) < OEDEMA_MM) & (image > OEDEMA_HU)
            image[oedema & available] = OEDEMA_HU
        blood = _MASK_FUNCTIONS[self.subtype](self, section, anatomy) & available
        texture = np.sin(0.3 * section.x[blood] + self.phase) * np.sin(0.23 * section.y[blood])
        image[blood] = self.density_hu + 3 * texture
        return blood


def _sample_heights(subtype: str, rng: np.random.Generator) -> tuple[float, float]:
    """Sample a span of over a quarter of the head, which intersects any scan of four slices."""
    if subtype == "intraventricular":
        return VENTRICLE_HEIGHTS
    span = rng.uniform(0.5, 0.64)
    # Subarachnoid blood pools in the basal cisterns.
    max_offset = 0.06 if subtype == "subarachnoid" else MAX_LESION_HEIGHT - SKULL_BASE_TOP - span
    low = SKULL_BASE_TOP + rng.uniform(0, max_offset)
    return low, low + span


def _mask_epidural(lesion: Lesion, section: Section, _: Anatomy) -> Mask:
    """A biconvex region between the skull and the detached dura."""
    size = lesion.compute_size(section.height)
    skull_mm = MEAN_RADIUS_MM * section.section_scale
    # The dura is an arc of a circle whose centre lies outside the head.
    radius_mm, thickness_mm = 52 * size, 24 * size
    centre_mm = skull_mm - thickness_mm + radius_mm
    radial_mm, angle = skull_mm - section.depth, lesion.side * section.azimuth - lesion.azimuth
    return np.asarray(
        np.hypot(radial_mm * np.cos(angle) - centre_mm, radial_mm * np.sin(angle)) < radius_mm
    )


def _mask_subdural(lesion: Lesion, section: Section, _: Anatomy) -> Mask:
    """A crescent that follows the skull around most of a hemisphere and stops at the falx."""
    centre = math.pi / 2 + 0.25 * (lesion.azimuth - math.pi / 2)
    relative_angle = (lesion.side * section.azimuth - centre) / 1.38
    undulation = 1 + 0.08 * np.sin(11 * section.azimuth + lesion.phase)
    return np.asarray(
        section.depth
        < 13 * lesion.compute_size(section.height) * undulation * (1 - relative_angle**2)
    )


def _mask_subarachnoid(lesion: Lesion, section: Section, anatomy: Anatomy) -> Mask:
    """The cisterns, the fissures, and the sulci of one hemisphere."""
    half_width = 1.3 + 1.2 * lesion.compute_size(section.height)
    is_near = abs(lesion.side * section.azimuth - lesion.azimuth) < 1.0
    sulci = is_near & (anatomy.compute_sulcus_distance(section) < half_width)
    return (
        sulci
        | anatomy.mask_fissures(section, half_width)
        | anatomy.mask_cisterns(section, half_width)
    )


def _mask_intraparenchymal(lesion: Lesion, section: Section, _: Anatomy) -> Mask:
    """A lobulated haematoma deep in one hemisphere."""
    return _compute_clot_distance(lesion, section) < 0


def _mask_intraventricular(lesion: Lesion, section: Section, anatomy: Anatomy) -> Mask:
    """One dilated ventricle, and the occipital horn of the other, where blood settles."""
    swelling_mm = (4 - 2 * anatomy.atrophy) * lesion.size_scale
    dilated_ventricle = anatomy.mask_ventricles(section, swelling_mm=swelling_mm) & (
        lesion.side * section.x > 0
    )
    return dilated_ventricle | (anatomy.mask_ventricles(section) & (section.y < -22))


def _compute_clot_distance(lesion: Lesion, section: Section) -> Field:
    """Return each pixel's approximate signed distance from an intraparenchymal haematoma."""
    x = section.x - 33 * section.section_scale * lesion.side * math.sin(lesion.azimuth)
    y = (section.y - 50 * section.section_scale * math.cos(lesion.azimuth)) / 1.25
    angle = np.arctan2(y, x) + lesion.phase + section.height
    lobes = 1 + 0.09 * np.sin(3 * angle) + 0.06 * np.sin(5 * angle + lesion.phase)
    radius = 15 * lesion.compute_size(section.height) * lobes
    return np.asarray(np.sqrt(x**2 + y**2) - radius, dtype=np.float32)


_MASK_FUNCTIONS: dict[str, Callable[[Lesion, Section, Anatomy], Mask]] = {
    "epidural": _mask_epidural,
    "subdural": _mask_subdural,
    "subarachnoid": _mask_subarachnoid,
    "intraparenchymal": _mask_intraparenchymal,
    "intraventricular": _mask_intraventricular,
}
