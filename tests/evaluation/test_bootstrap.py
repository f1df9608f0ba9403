import tracemalloc

import numpy as np

from fedmaf_flwr.evaluation import metrics, statistics
from fedmaf_flwr.evaluation.bootstrap import PatientIndex, draw_weights, estimate_statistics


def collect_draws(seed, block_size):
    return np.vstack(list(draw_weights(7, draws=500, seed=seed, block_size=block_size)))


def test_draw_weights_depends_on_seed_and_not_on_block_size():
    assert np.array_equal(collect_draws(0, block_size=3), collect_draws(0, block_size=1000))
    assert not np.array_equal(collect_draws(0, block_size=3), collect_draws(1, block_size=3))


def test_draw_weights_samples_patient_count_patients_uniformly():
    weights = collect_draws(0, block_size=64)
    assert weights.sum(axis=1).tolist() == [7] * 500
    assert np.allclose(weights.mean(axis=0), 1, atol=0.15)


def test_estimate_statistics_on_large_cohort_uses_bounded_memory():
    generator = np.random.default_rng(0)
    cases = PatientIndex(np.arange(25_000) // 30)
    labels, scores = generator.random(25_000) < 0.13, generator.random(25_000)
    auroc = statistics.build_ranking_statistic(cases, labels, scores, metrics.compute_auroc)
    tracemalloc.start()
    try:
        estimate_statistics({"auroc": auroc}, cases, draws=250, seed=0)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 40e6  # An array of all draws by all slices would take 50 MB.
