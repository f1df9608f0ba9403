"""The arrays in a masked sum, on which the sites and the server must agree."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
from flwr.app import Array

from fedmaf_flwr.evaluation.histogram import BIN_COUNT, Histogram, ValidationCounts
from fedmaf_flwr.federation.partial_labels import PREFIX_BY_LABEL
from fedmaf_flwr.model.layout import Layout, TensorSpec
from fedmaf_flwr.privacy.secure_aggregation.messages import UPDATE_GROUP, ShareKeysRequest
from fedmaf_flwr.privacy.secure_aggregation.primitives import FixedPoint, RingArray
from fedmaf_flwr.scans.subtypes import SUBTYPES

# A site encodes the change in each value. A BatchNorm variance can change by orders of magnitude.
_ENCODINGS = {
    "parameters": FixedPoint(total_bits=32, integer_bits=4),
    "statistics": FixedPoint(total_bits=64, integer_bits=31),
}
_SUMMARY_ENCODING = FixedPoint(total_bits=32, integer_bits=6)
SUMMARY_PREFIX = "summary."  # Of the inputs for summaries that have a value per parameter.
HISTOGRAMS = "histograms"
_HISTOGRAM_SHAPE = (3 + len(SUBTYPES), 2, BIN_COUNT)


def get_encoding(input_name: str) -> FixedPoint:
    """Return the encoding of the input `input_name`, which is not the histograms."""
    return _ENCODINGS.get(input_name, _SUMMARY_ENCODING)


def create_zero_inputs(layout: Layout, view: ShareKeysRequest) -> dict[str, RingArray]:
    """Return by name, filled with zeros, the inputs that `view` sums for a model with `layout`."""
    lengths = {
        "parameters": layout.parameters.stop,
        "statistics": layout.statistics.stop - layout.statistics.start,
        **{SUMMARY_PREFIX + name: layout.parameters.stop for name in view.summaries},
    }
    inputs = {
        name: np.zeros(length, get_encoding(name).dtype)
        for name, length in lengths.items()
        if length and view.weights
    }
    if view.count_bits:
        inputs[HISTOGRAMS] = np.zeros(np.prod(_HISTOGRAM_SHAPE), f"<u{view.count_bits // 8}")
    return inputs


def get_weight_group(tensor: TensorSpec) -> str:
    """Return the name of the tensors in which each site has the same weight as in `tensor`."""
    labels = (label for label, prefix in PREFIX_BY_LABEL.items() if tensor.name.startswith(prefix))
    return "/".join((tensor.branch, *labels))


def iterate_segments(layout: Layout, input_name: str) -> Iterator[tuple[slice, str]]:
    """Yield each span of the input `input_name` for `layout`, with its weight group."""
    if input_name == "statistics":
        yield slice(None), UPDATE_GROUP
    elif input_name != HISTOGRAMS:
        tensors = layout.spans("parameter")
        for group, entries in groupby(tensors, lambda entry: get_weight_group(entry[0])):
            spans = [span for _, span in entries]
            yield slice(spans[0].start, spans[-1].stop), group


def encode_histograms(counts: ValidationCounts) -> RingArray:
    """Return `counts` as one dense array. A sparse one would reveal the occupied bins."""
    dense = np.zeros(_HISTOGRAM_SHAPE, np.uint32)
    subtypes = (counts.subtypes[name] for name in SUBTYPES)
    histograms = (counts.stage1, counts.patient, counts.scan_histogram, *subtypes)
    for rows, histogram in zip(dense, histograms, strict=True):
        rows[:, list(histogram.bins)] = histogram.positives, histogram.negatives
    return dense.ravel()


def decode_histograms(dense: RingArray) -> ValidationCounts:
    """Invert `encode_histograms`. Raises ValueError if `dense` has an impossible count."""
    histograms = []
    for rows in dense.reshape(_HISTOGRAM_SHAPE):
        bins = np.flatnonzero(rows.any(axis=0))
        positives, negatives = rows[:, bins].tolist()
        histograms.append(Histogram(bins=bins.tolist(), positives=positives, negatives=negatives))
    stage1, patient, volumes, *subtypes = histograms
    return ValidationCounts(
        stage1=stage1,
        patient=patient,
        subtypes=dict(zip(SUBTYPES, subtypes, strict=True)),
        volumes=None if volumes == patient else volumes,
    )


def serialize_input(values: RingArray) -> Array:
    """Copy the masked `values` into a Flower array."""
    return Array(values.dtype.name, values.shape, "raw", values.tobytes())
