"""The size, shape and pose of a head, and the coordinates of a section through it.

Anatomy is defined in the millimetres of a standard adult head, then scaled to the patient's.
Height runs from 0 at the skull base to 1 just under the vertex.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float32]
Mask = NDArray[np.bool_]

# Inner dimensions of the standard skull.
HALF_WIDTH_MM = 66.0
HALF_LENGTH_MM = 83.0
HEIGHT_MM = 125.0
MEAN_RADIUS_MM = (HALF_WIDTH_MM + HALF_LENGTH_MM) / 2


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    """One head's deviation from the standard shape, and its pose in the scanner."""

    scale: float
    width_scale: float
    forehead_taper: float
    widest_height: float
    base_taper: float
    vertex_height: float
    rotation_radians: float
    centre_mm: tuple[float, float]

    @classmethod
    def sample_parameters(cls, age: float, rng: np.random.Generator) -> Self:
        """Sample a head shape for a patient of `age` from `rng`."""
        return cls(
            scale=(1 - 0.24 * math.exp(-age / 5)) * rng.uniform(0.94, 1.04),
            width_scale=rng.uniform(0.95, 1.07),
            forehead_taper=rng.uniform(0.02, 0.11),
            widest_height=rng.uniform(0.36, 0.46),
            base_taper=rng.uniform(0.08, 0.2),
            vertex_height=rng.uniform(1.04, 1.12),
            rotation_radians=rng.uniform(-0.2, 0.2),
            centre_mm=(rng.uniform(-6, 6), rng.uniform(-4, 4)),
        )

    def compute_section_scale(self, height: float) -> float:
        """Return the size of the section at `height`, as a fraction of the widest section."""
        height_offset = height - self.widest_height
        if height_offset < 0:
            return 1 - self.base_taper * (height_offset / self.widest_height) ** 2
        return math.sqrt(1 - (height_offset / (self.vertex_height - self.widest_height)) ** 2.5)


@dataclass(frozen=True, kw_only=True)
class Plane:
    """Each pixel's coordinates in the standard head, which are the same in all slices."""

    x: Field  # toward the image's right
    y: Field  # toward the nose
    radius: Field  # 1 on the inner skull at its widest
    azimuth: Field  # radians from the nose, positive to the image's right

    @classmethod
    def from_shape(cls, shape: HeadShape, *, size: int, field_of_view_mm: float) -> Self:
        """Map `size` × `size` pixels, spanning `field_of_view_mm`, onto a head of `shape`."""
        edge_mm = field_of_view_mm * (size - 1) / (2 * size)
        coordinates = np.linspace(-edge_mm, edge_mm, size, dtype=np.float32)
        right, up = (
            coordinates[None, :] - shape.centre_mm[0],
            -coordinates[:, None] - shape.centre_mm[1],
        )
        cos, sin = math.cos(shape.rotation_radians), math.sin(shape.rotation_radians)
        x: Field = (cos * right + sin * up) / (shape.scale * shape.width_scale)
        y: Field = (cos * up - sin * right) / shape.scale
        longitudinal = y / HALF_LENGTH_MM
        lateral = x / (HALF_WIDTH_MM * (1 - shape.forehead_taper * longitudinal))
        radius = np.sqrt(lateral**2 + longitudinal**2)
        return cls(x=x, y=y, radius=radius, azimuth=np.arctan2(lateral, longitudinal))

    def build_section(
        self, *, height: float, section_scale: float, midline_shift_mm: float
    ) -> "Section":
        """Return the slice at `height`, where the head has `section_scale`.

        `midline_shift_mm` displaces the centre of the brain, and not the skull.
        """
        depth = (section_scale - self.radius) * MEAN_RADIUS_MM
        x = self.x - midline_shift_mm * (depth / 45).clip(0, 1)
        return Section(
            height=height,
            section_scale=section_scale,
            x=x,
            y=self.y,
            azimuth=self.azimuth,
            depth=depth,
        )


@dataclass(frozen=True, kw_only=True)
class Section:
    """The coordinates of one slice, as in `Plane`."""

    height: float
    section_scale: float
    x: Field
    y: Field
    azimuth: Field
    depth: Field  # below the inner table of the skull; negative outside it

    def mask_ellipse(self, x: float, y: float, half_width: float, half_length: float) -> Mask:
        """Return the mask of the ellipse at (`x`, `y`) with `half_width` and `half_length`."""
        return _mask_unit_circle((self.x - x) / half_width, (self.y - y) / half_length)

    def mask_mirrored_ellipses(
        self, x: float, y: float, half_width: float, half_length: float
    ) -> Mask:
        """Return the mask of two ellipses at (±`x`, `y`) with `half_width` and `half_length`."""
        return _mask_unit_circle((abs(self.x) - x) / half_width, (self.y - y) / half_length)

    def interpolate_by_height(self, knots: dict[float, float]) -> float:
        """Interpolate `knots` (ascending height to value) at this section's height."""
        return float(np.interp(self.height, list(knots), list(knots.values())))


def _mask_unit_circle(x: Field, y: Field) -> Mask:
    return np.asarray(x**2 + y**2 < 1)
