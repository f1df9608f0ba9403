import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from fedmaf_flwr.evaluation.thresholds import Thresholds
from fedmaf_flwr.scans.subtypes import SUBTYPES


def generate_scores(generator, labels):
    return expit(generator.normal(4 * labels - 2, 2.5))


def generate_predictions(seed=0, patient_count=13, slice_count=30):
    generator = np.random.default_rng(seed)
    patients, size = np.repeat(np.arange(patient_count), slice_count), patient_count * slice_count
    labels = ((patients % 2 == 0) & (generator.random(size) < 0.4)).astype(int)
    has_mask = labels * (generator.random(size) < 0.8)
    true_pixels = has_mask * generator.integers(1, 200, size)
    predicted_pixels = generator.integers(0, 200, size)
    overlap_pixels = generator.integers(0, np.minimum(true_pixels, predicted_pixels) + 1)
    dice = 2 * overlap_pixels / np.maximum(true_pixels + predicted_pixels, 1)
    table = pd.DataFrame(
        {
            "patient": [f"{number:03}" for number in patients],
            "scan": patients,
            "scan_subtypes": "",
            "label": labels,
            "score": generate_scores(generator, labels),
            "dice": np.where(has_mask, dice, np.nan),
            "has_mask": has_mask,
            "mask_pixels": true_pixels,
            "outline_pixels": predicted_pixels,
            "overlap_pixels": overlap_pixels,
            "age": generator.uniform(5, 80, patient_count)[patients],
            "sex": generator.integers(0, 2, patient_count)[patients].astype(float),
            "position": np.tile(np.linspace(0, 1, slice_count), patient_count),
        }
    )
    for name in SUBTYPES:
        table[name] = labels * (generator.random(size) < 0.35)
        table[f"{name}_score"] = generate_scores(generator, table[name].to_numpy())
    table.loc[(labels == 1) & ~table[list(SUBTYPES)].any(axis=1), "epidural"] = 1
    return table.sample(frac=1, random_state=seed)


@pytest.fixture
def make_predictions():
    """Returns shuffled prediction tables in which every second patient is positive."""
    return generate_predictions


@pytest.fixture
def thresholds():
    subtypes = dict(zip(SUBTYPES, (0.3, 0.4, 0.5, 0.7, 0.8), strict=True))
    return Thresholds(stage1=0.6, patient=0.97, subtypes=subtypes)
