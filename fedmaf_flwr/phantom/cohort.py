"""The phantom as a labelled cohort."""

import hashlib
from functools import partial

import numpy as np

from fedmaf_flwr.config.schema import PhantomSettings
from fedmaf_flwr.phantom import Subject, render_head, sample_subjects
from fedmaf_flwr.scans.cohort import Cohort, Pixels, Scan, Slice
from fedmaf_flwr.scans.subtypes import SUBTYPES
from fedmaf_flwr.scans.windows import apply_windows


def generate_phantom_cohort(settings: PhantomSettings) -> Cohort:
    """Return the synthetic cohort of the size and seed in `settings`."""
    subjects = sample_subjects(settings.patients, seed=settings.seed)
    return Cohort(
        name="Phantom",
        synthetic=True,
        scans=tuple(_build_scan(subject, settings) for subject in subjects),
        loaders={subject.id: partial(_load_pixels, subject, settings) for subject in subjects},
    )


def _build_scan(subject: Subject, settings: PhantomSettings) -> Scan:
    head = render_head(subject, slices=settings.slices, size=settings.size)
    slices = []
    for number, codes in enumerate(head.lesion_codes, start=1):
        subtypes = tuple(SUBTYPES[code - 1] for code in np.unique(codes[codes > 0]))
        label = bool(subtypes)
        slices.append(Slice(number=number, label=label, subtypes=subtypes, has_mask=label))
    return Scan(
        id=subject.id,
        patient=subject.id,
        age=subject.age,
        sex=1 if subject.male else 0,
        slices=tuple(slices),
        digest=hashlib.sha256(head.hounsfield.tobytes() + head.lesion_codes.tobytes()).hexdigest(),
    )


def _load_pixels(subject: Subject, settings: PhantomSettings) -> Pixels:
    head = render_head(subject, slices=settings.slices, size=settings.size)
    return Pixels(apply_windows(head.hounsfield), head.lesion_codes > 0)
