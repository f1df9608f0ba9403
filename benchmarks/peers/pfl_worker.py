"""Start one of pfl's processes as torchrun would, but with a file for the rendezvous.

torchrun's own rendezvous server listens on every address of the machine.
"""

import os
from functools import partial

import torch.distributed

from benchmarks.task import load_task

if __name__ == "__main__":
    torch.distributed.init_process_group = partial(
        torch.distributed.init_process_group,
        init_method=(load_task().directory / "rendezvous").as_uri(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    from benchmarks.peers.pfl_algorithm import main  # pfl joins the group as it is imported.

    main()
