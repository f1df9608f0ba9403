"""Rendering of a subject's scan, one slice at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedmaf_flwr.phantom.anatomy import Anatomy
from fedmaf_flwr.phantom.geometry import HEIGHT_MM, Field, HeadShape, Plane, Section
from fedmaf_flwr.phantom.lesions import Lesion
from fedmaf_flwr.phantom.population import SCANNERS, Subject
from fedmaf_flwr.scans.subtypes import SUBTYPES

MIN_SLICE_COUNT = 4
MIN_SIZE = 64


@dataclass(frozen=True)
class Head:
    """A scan of shape (slices, size, size), from skull base to vertex, nose toward row 0."""

    hounsfield: NDArray[np.int16]
    lesion_codes: NDArray[np.uint8]  # 0 for none, else 1 + the index into SUBTYPES
    spacing: tuple[float, float, float]  # slice, row, column, in mm


def render_head(subject: Subject, *, slices: int, size: int) -> Head:
    """Render `subject` as `slices` images of `size` pixels. Neither changes the anatomy."""
    if slices < MIN_SLICE_COUNT or size < MIN_SIZE:
        raise ValueError(
            f"A phantom needs at least {MIN_SLICE_COUNT} slices of {MIN_SIZE} pixels, "
            f"not {slices} of {size}."
        )
    body_rng, lesion_rng, noise_rng = np.random.default_rng(subject.seed).spawn(3)
    scanner = SCANNERS[subject.scanner]
    shape, anatomy = (
        HeadShape.sample_parameters(subject.age, body_rng),
        Anatomy.sample_parameters(subject.age, body_rng),
    )
    lesions = _sample_lesions(subject.subtypes, lesion_rng)
    plane = Plane.from_shape(shape, size=size, field_of_view_mm=scanner.field_of_view_mm)

    hounsfield = np.empty((slices, size, size), dtype=np.int16)
    labels = np.empty(hounsfield.shape, dtype=np.uint8)
    for index in range(slices):
        height = (index + 0.5) / slices
        shift = sum(lesion.compute_midline_shift_mm(height) for lesion in lesions)
        section = plane.build_section(
            height=height, section_scale=shape.compute_section_scale(height), midline_shift_mm=shift
        )
        tissue, labels[index] = _render_section(section, anatomy, lesions)
        hounsfield[index] = scanner.acquire_slice(tissue, noise_rng)

    pixel_mm = scanner.field_of_view_mm / size
    return Head(hounsfield, labels, (HEIGHT_MM * shape.scale / slices, pixel_mm, pixel_mm))


def _sample_lesions(subtypes: Sequence[str], rng: np.random.Generator) -> list[Lesion]:
    """Alternate the sides, so that one lesion does not occlude another."""
    side = int(rng.choice((-1, 1)))
    return [
        Lesion.sample_parameters(name, side * (-1) ** order, rng)
        for order, name in enumerate(subtypes)
    ]


def _render_section(
    section: Section, anatomy: Anatomy, lesions: Sequence[Lesion]
) -> tuple[Field, NDArray[np.uint8]]:
    tissue = anatomy.render_tissues(section)
    labels = np.zeros(tissue.shape, dtype=np.uint8)
    for lesion in lesions:
        if lesion.compute_size(section.height) > 0:
            blood = lesion.render_blood(tissue, section, anatomy, available=labels == 0)
            labels[blood] = 1 + SUBTYPES.index(lesion.subtype)
    return tissue, labels
