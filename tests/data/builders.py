"""Scans without pixels, and configurations, for the tests of the split and the partition."""

from collections.abc import Sequence
from functools import cache

from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.config.schema import Config
from fedmaf_flwr.scans.cohort import Scan, Slice

SliceSubtypes = Sequence[tuple[str, ...]]


@cache
def build_config(*overrides: str) -> Config:
    return load_config(["recipe=paper", *overrides])


def build_scans(subtypes_by_scan: Sequence[SliceSubtypes]) -> list[Scan]:
    """Return scans 001, 002 and so on, from the subtypes of each of their slices."""
    return [
        Scan(
            id=f"{number:03d}",
            patient=f"{number:03d}",
            age=40,
            sex=number % 2,
            slices=tuple(
                Slice(number=index, label=bool(names), subtypes=names, has_mask=bool(names))
                for index, names in enumerate(slice_subtypes, start=1)
            ),
            digest=f"{number:03d}",
        )
        for number, slice_subtypes in enumerate(subtypes_by_scan, start=1)
    ]


def _build_ct_ich_like_scans() -> list[Scan]:
    counts = {"epidural": 15, "intraparenchymal": 8, "subdural": 4, "subarachnoid": 3}
    positives = [[(), (name,), (name,)] for name, count in counts.items() for _ in range(count)]
    for name in ("epidural", "intraparenchymal"):
        positives += [[(), (name,), (name, "intraventricular")]] * 3
    return build_scans(positives + [[(), (), ()]] * 46)


# 82 patients, 36 of them positive, with subtypes about as imbalanced as CT-ICH's.
SCANS = _build_ct_ich_like_scans()
