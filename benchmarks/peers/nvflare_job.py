"""NVFlare's simulator: its FedAvg recipe, with `nvflare_site.py` at each site."""

from pathlib import Path

from nvflare.app_opt.pt.recipes.fedavg import FedAvgRecipe
from nvflare.client.config import ExchangeFormat
from nvflare.recipe import SimEnv

from benchmarks.task import TIMED_ROUND, load_task
from benchmarks.tutorial import TutorialNetwork


def main() -> None:
    """Run this part of the benchmark task."""
    task = load_task()
    recipe = FedAvgRecipe(
        model=TutorialNetwork(),
        min_clients=task.site_count,
        num_rounds=TIMED_ROUND + 1,
        train_script=str(Path(__file__).with_name("nvflare_site.py")),
        server_expected_format=ExchangeFormat.PYTORCH,  # Avoids a conversion to numpy and back.
    )
    # A process for every site, even on fewer cores. With fewer, the simulator starts a new
    # process for each task, and every one of them imports torch again.
    workspace = str(task.directory / "workspace")
    recipe.execute(
        SimEnv(num_clients=task.site_count, num_threads=task.site_count, workspace_root=workspace)
    )


if __name__ == "__main__":
    main()
