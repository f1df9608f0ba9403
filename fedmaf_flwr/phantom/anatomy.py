"""Normal anatomy of the phantom: tissues in Hounsfield units, and cerebrospinal fluid spaces."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedmaf_flwr.phantom.geometry import MEAN_RADIUS_MM, Field, Mask, Section

AIR_HU = -1000
FAT_HU = -50
FLUID_HU = 7
WHITE_MATTER_HU = 27
GREY_MATTER_HU = 37
SCALP_HU = 40
FALX_HU = 48

SKULL_BASE_TOP = 0.14
VENTRICLE_HEIGHTS = (0.28, 0.72)


@dataclass(frozen=True, kw_only=True)
class Anatomy:
    """The tissue parameters of one patient."""

    skull_mm: float
    scalp_mm: float
    bone_hu: float
    atrophy: float  # 0 at birth, about 1 at ninety: widens the sulci and the ventricles
    sulcus_count: int
    phases: tuple[float, float, float]

    @classmethod
    def sample_parameters(cls, age: float, rng: np.random.Generator) -> Self:
        """Sample the parameters for a patient of `age` from `rng`."""
        maturity = 1 - 0.4 * math.exp(-age / 8)
        first, second, third = rng.uniform(0, math.tau, 3).tolist()
        return cls(
            skull_mm=maturity * rng.uniform(6, 8),
            scalp_mm=rng.uniform(5.5, 8),
            bone_hu=maturity * rng.uniform(1000, 1300),
            atrophy=min(age / 90, 1) * rng.uniform(0.7, 1.1),
            sulcus_count=int(rng.integers(20, 26)),
            phases=(first, second, third),
        )

    def render_tissues(self, section: Section) -> Field:
        """Return the HU of `section`, with no blur and no noise."""
        image = self._render_brain(section)
        self._render_skull_and_scalp(image, section)
        if section.height < SKULL_BASE_TOP:
            self._render_skull_base(image, section)
        return image

    def compute_sulcus_distance(self, section: Section) -> Field:
        """Return the distance in mm from each pixel of `section` to the nearest sulcus."""
        first, second, third = self.phases
        azimuth, depth, height = section.azimuth, section.depth, section.height
        fold_phase = self.sulcus_count * azimuth + 1.6 * np.sin(5 * azimuth + first + 6 * height)
        fold_phase += 0.9 * np.sin(0.26 * depth + 7 * azimuth + second + 9 * height)
        gyrus_mm = (MEAN_RADIUS_MM * section.section_scale - depth).clip(min=15) / self.sulcus_count
        lateral_distance = 2 * gyrus_mm * abs(np.sin(fold_phase / 2))
        sulcus_depth = section.section_scale * (13 + 5 * np.sin(9 * azimuth + third + 5 * height))
        return np.asarray(
            lateral_distance + 0.5 * (depth - sulcus_depth).clip(min=0), dtype=np.float32
        )

    def mask_fissures(self, section: Section, half_width: float) -> Mask:
        """Return the interhemispheric and Sylvian fissures in `section`, of `half_width` mm."""
        undulation = np.sin(0.2 * section.y + self.phases[0])
        fissures = _mask_interhemispheric_region(section) & (
            abs(section.x + 0.5 * undulation) < half_width
        )
        if SKULL_BASE_TOP < section.height < 0.55:
            lateral = abs(section.x)
            medial_end = section.interpolate_by_height({0.27: 0, 0.36: 36, 0.55: 46})
            centreline = section.interpolate_by_height({0.2: 18, 0.55: 0}) + 0.2 * lateral
            centreline = centreline + 2 * np.sin(0.2 * section.x + self.phases[1])
            fissures |= (abs(section.y - centreline) < half_width) & (lateral > medial_end)
        return fissures

    def mask_cisterns(self, section: Section, half_width: float) -> Mask:
        """Return the basal cisterns in `section`, of `half_width` mm."""
        if not SKULL_BASE_TOP < section.height < 0.32:
            return np.zeros(section.x.shape, dtype=np.bool_)
        perimesencephalic = section.mask_ellipse(0, -8, 13 + 2 * half_width, 13 + 2 * half_width)
        suprasellar = abs(section.x) + 1.3 * abs(section.y - 15) < 10 + 3 * half_width
        return (perimesencephalic | suprasellar) & ~section.mask_ellipse(0, -7, 13, 13)

    def mask_ventricles(self, section: Section, *, swelling_mm: float = 0) -> Mask:
        """Return the lateral ventricles in `section`, dilated by `swelling_mm`."""
        if not VENTRICLE_HEIGHTS[0] <= section.height <= VENTRICLE_HEIGHTS[1]:
            return np.zeros(section.x.shape, dtype=np.bool_)
        longitudinal = (section.y + 5) / section.interpolate_by_height(
            {0.28: 40, 0.5: 44, 0.72: 30}
        )
        # In inferior slices, the thalami separate the frontal and occipital horns.
        constriction = section.interpolate_by_height({0.28: 2.0, 0.44: 1.4, 0.56: 0.2, 0.72: 0})
        profile = (1 - longitudinal**4).clip(min=0) * (
            1 - constriction * (1 - 3 * longitudinal**2).clip(min=0)
        )
        half_width = 3.6 + 3.4 * self.atrophy
        horn_offset = (
            section.interpolate_by_height({0.28: 20, 0.55: 16, 0.72: 5}) * (longitudinal - 0.2) ** 2
        )
        distance = abs(abs(section.x) - (half_width + 1 + horn_offset))
        return np.asarray(distance < (half_width + swelling_mm) * profile)

    def _render_brain(self, section: Section) -> Field:
        sulcus_distance = self.compute_sulcus_distance(section)
        cortex = np.minimum(sulcus_distance, section.depth - 1.5)
        grey_matter_fraction = (2.5 - cortex / 2.2).clip(0, 1)
        image = WHITE_MATTER_HU + (GREY_MATTER_HU - WHITE_MATTER_HU) * grey_matter_fraction
        if 0.3 < section.height < 0.52:
            lentiform_nuclei = section.mask_mirrored_ellipses(26, 8, 7, 16)
            thalami = section.mask_mirrored_ellipses(11, -12, 9, 13)
            image[lentiform_nuclei | thalami] = GREY_MATTER_HU - 2
        gap = 0.45 + 0.75 * self.atrophy
        # A sulcus is thinner than a slice, so it never shows as pure fluid.
        image[(sulcus_distance < gap) | (section.depth < 1.5 * gap)] = FLUID_HU + 10
        image[self.mask_fissures(section, gap + 0.6) | self.mask_cisterns(section, gap)] = (
            FLUID_HU + 5
        )
        image[_mask_interhemispheric_region(section) & (abs(section.x) < 0.7)] = FALX_HU
        image[self.mask_ventricles(section)] = FLUID_HU
        return np.asarray(image, dtype=np.float32)

    def _render_skull_and_scalp(self, image: Field, section: Section) -> None:
        # Near the vertex a slice crosses the layers obliquely, so they appear thicker.
        outward = -section.depth * math.sqrt(section.section_scale)
        image[outward > 0] = self.bone_hu
        image[outward > self.skull_mm] = SCALP_HU
        image[abs(outward - self.skull_mm - 0.5 * self.scalp_mm) < 0.5] = FAT_HU
        image[outward > self.skull_mm + self.scalp_mm] = AIR_HU

    def _render_skull_base(self, image: Field, section: Section) -> None:
        front = 83 * section.section_scale
        lateral, inside = abs(section.x), section.depth > 0
        image[section.mask_ellipse(0, front + 10, 8, 12) & (image == AIR_HU)] = SCALP_HU
        face = (
            section.y
            > section.interpolate_by_height({0: 18, SKULL_BASE_TOP: 32}) + 0.006 * lateral**2
        )
        petrous_ridges = (abs(section.y - 12 + 0.7 * lateral) < 2 + 0.1 * lateral) & (lateral > 6)
        image[inside & (face | petrous_ridges)] = self.bone_hu
        image[section.mask_mirrored_ellipses(26, front - 18, 15, 21)] = FAT_HU
        image[section.mask_mirrored_ellipses(28, front - 9, 12, 12)] = SCALP_HU
        image[section.mask_mirrored_ellipses(28, front - 9, 10, 10)] = FLUID_HU
        image[section.mask_mirrored_ellipses(5, front - 19, 3.5, 20)] = AIR_HU


def _mask_interhemispheric_region(section: Section) -> Mask:
    """Return where the hemispheres are separate: anterior, posterior and superior to ventricles."""
    return abs(section.y + 5) > section.interpolate_by_height(
        {0.2: 26, 0.4: 42, 0.66: 38, 0.74: -1}
    )
