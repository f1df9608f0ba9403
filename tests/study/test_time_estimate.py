import pytest

from fedmaf_flwr.study.time_estimate import RunTiming, estimate_remaining_seconds


def test_estimate_remaining_seconds_before_a_steady_round_is_unknown():
    timing = RunTiming("a", 1, planned_rounds=10, start_time=0)
    timing.record_rounds([], now=5)
    timing.record_rounds([25], now=30)
    assert estimate_remaining_seconds([timing], 1, now=30) is None


@pytest.mark.parametrize(("slot_count", "expected"), [(1, 100 + 140 + 65 + 65), (2, 140 + 65)])
def test_estimate_remaining_seconds_separates_overhead_from_rounds(slot_count, expected):
    """A run takes 20 s to start, 20 s to end, and 10 s a round per 100 units of cost."""
    started = RunTiming("large", 100, planned_rounds=10, start_time=0)
    started.record_rounds([], now=5)
    started.record_rounds([25, 10], now=40)
    waiting = [RunTiming("large", 100, 10), RunTiming("small", 25, 10), RunTiming("small", 25, 10)]
    estimate = estimate_remaining_seconds([started, *waiting], slot_count, now=40)
    assert estimate == pytest.approx(expected)


def test_estimate_remaining_seconds_ignores_resumed_rounds_and_unrun_rounds():
    stopped_early = RunTiming("a", 1, planned_rounds=100, start_time=0, end_time=37)
    stopped_early.record_rounds([900] * 5, now=1)
    stopped_early.record_rounds([*[900] * 5, 15, 10, 10], now=35)
    failed = RunTiming("b", 1, planned_rounds=100, start_time=37, end_time=38)
    estimate = estimate_remaining_seconds([stopped_early, failed, RunTiming("a", 1, 4)], 1, now=38)
    assert estimate == pytest.approx(5 + 4 * 10 + 2)
