import torch

from fedmaf_flwr.data.slices import _reserve_gpu_memory


class Owner:
    pass


def test_reserve_gpu_memory_many_sites_share_one_budget_until_released(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2000, 2000))
    device, owners = torch.device("cuda"), [Owner() for _ in range(4)]
    assert [_reserve_gpu_memory(owner, 40, device) for owner in owners] == [
        True,
        True,
        False,
        False,
    ]
    del owners[0]
    assert _reserve_gpu_memory(owners[-1], 40, device)
