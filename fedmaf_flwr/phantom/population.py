"""The phantom's four scanners, and its patients, whose metadata is independent of their labels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from fedmaf_flwr.scans.subtypes import SUBTYPES

MIN_HU = -1024


@dataclass(frozen=True, kw_only=True)
class Scanner:
    """One site's acquisition parameters, and the age range of its patients."""

    noise_hu: float
    offset_hu: float
    blur_mm: float
    field_of_view_mm: float
    ages: tuple[float, float]

    def acquire_slice(
        self, tissue: NDArray[np.float32], rng: np.random.Generator
    ) -> NDArray[np.int16]:
        """Apply this scanner's blur, offset and noise (from `rng`) to the exact HU `tissue`."""
        pixel_mm = self.field_of_view_mm / len(tissue)
        image = gaussian_filter(tissue, self.blur_mm / pixel_mm, truncate=3.0)
        image += self.offset_hu + self.noise_hu * rng.standard_normal(image.shape, np.float32)
        return np.asarray(np.rint(image).clip(min=MIN_HU), dtype=np.int16)


SCANNERS = (
    Scanner(noise_hu=2.0, offset_hu=0, blur_mm=0.55, field_of_view_mm=222, ages=(18, 70)),
    Scanner(noise_hu=4.5, offset_hu=3, blur_mm=0.35, field_of_view_mm=216, ages=(1, 17)),
    Scanner(noise_hu=2.8, offset_hu=-3, blur_mm=0.70, field_of_view_mm=236, ages=(50, 90)),
    Scanner(noise_hu=3.6, offset_hu=1.5, blur_mm=0.45, field_of_view_mm=228, ages=(8, 50)),
)


@dataclass(frozen=True)
class Subject:
    """A synthetic patient. These fields determine every voxel of the scan."""

    id: str
    age: float
    male: bool
    scanner: int  # Index into SCANNERS.
    subtypes: tuple[str, ...]
    seed: int


def sample_subjects(count: int, *, seed: int) -> list[Subject]:
    """Return `count` subjects, half of them positive. For one `seed`, a larger count appends."""
    rng = np.random.default_rng(seed)
    diagnoses = _sample_diagnoses(rng)
    return [
        Subject(
            id=f"{index + 1:03d}",
            age=age,
            male=male,
            scanner=index % len(SCANNERS),
            subtypes=next(diagnoses) if is_positive else (),
            seed=int(rng.integers(2**32)),
        )
        for index, (age, male, is_positive) in enumerate(islice(_sample_matched_pairs(rng), count))
    ]


def _sample_matched_pairs(rng: np.random.Generator) -> Iterator[tuple[float, bool, bool]]:
    """Yield (age, male, is_positive) for each scanner in rotation.

    Every case has a control of the same scanner and sex and of similar age. In a small cohort,
    independent samples would correlate these with the label by chance.
    """
    min_ages, max_ages = np.transpose([scanner.ages for scanner in SCANNERS])
    balanced_flags = np.arange(len(SCANNERS)) % 2 == 0
    while True:
        pair_ages = rng.uniform(min_ages, max_ages)
        males, is_case_first = rng.permutation(balanced_flags), rng.permutation(balanced_flags)
        for labels in (is_case_first, ~is_case_first):
            ages = (pair_ages * rng.uniform(0.92, 1.08, len(SCANNERS))).round(1)
            yield from zip(ages.tolist(), males.tolist(), labels.tolist(), strict=True)


def _sample_diagnoses(rng: np.random.Generator) -> Iterator[tuple[str, ...]]:
    """Yield successive permutations of the subtypes. One element of each has a second subtype."""
    for paired_index in cycle(rng.permutation(len(SUBTYPES))):
        for index in rng.permutation(len(SUBTYPES)):
            indices = (index, (index + 1) % len(SUBTYPES)) if index == paired_index else (index,)
            yield tuple(SUBTYPES[subtype_index] for subtype_index in sorted(indices))
