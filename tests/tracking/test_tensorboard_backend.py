import pytest

event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_tensorboard_backend_extended_run_has_each_round_once(launch_run, run_directory):
    launch_run("tensorboard", 2)
    launch_run("tensorboard", 4)

    # Without purging, so that the reader cannot hide a repeated round.
    events = event_accumulator.EventAccumulator(
        str(run_directory / "tracking/tensorboard"), purge_orphaned_data=False
    ).Reload()
    assert events.Tags()["scalars"] == ["loss", "test.stage1.auroc"]
    losses = events.Scalars("loss")
    assert [event.step for event in losses] == [1, 2, 3, 4]
    assert [event.value for event in losses] == pytest.approx([1, 0.5, 1 / 3, 0.25])
    assert {event.step: event.value for event in events.Scalars("test.stage1.auroc")} == {4: 0.5}
    assert b"rounds: 4" in events.Tensors("settings")[0].tensor_proto.string_val[0]
