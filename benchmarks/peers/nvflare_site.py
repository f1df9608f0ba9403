"""A site under NVFlare's Client API: score the incoming model, then train it."""

import nvflare.client as flare
import torch

from benchmarks.task import load_task
from benchmarks.tutorial import TutorialNetwork, train_site, validate_site


def main() -> None:
    """Run this part of the benchmark task."""
    task, network = load_task(), TutorialNetwork()
    torch.set_num_threads(task.thread_count)
    flare.init()
    site = int(flare.get_site_name().removeprefix("site-")) - 1
    while flare.is_running():
        received = flare.receive()
        network.load_state_dict(received.params)
        round_number = received.current_round + 1
        metrics = {"accuracy": validate_site(network, site, round_number)}
        train_site(network, site, round_number)
        weight = {"NUM_STEPS_CURRENT_ROUND": task.count_site_slices(site)}
        flare.send(flare.FLModel(params=network.state_dict(), metrics=metrics, meta=weight))


if __name__ == "__main__":
    main()
