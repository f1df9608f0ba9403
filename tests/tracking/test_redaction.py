from fedmaf_flwr.config.compose import load_config
from fedmaf_flwr.tracking.redaction import select_public_settings


def test_select_public_settings_with_paths_and_addresses_omits_them():
    keys = ("labels", "split.file", "partition.file", "cache_dir", "pretrained")
    config = load_config([*(f"{key}=/secret/x" for key in keys), "ray.address=secret:6379"])
    options = {"weights": "/secret/w.npy", "files": ["a", r"C:\secret"], "momentum": 0.9}
    config = config.model_copy(update={"strategy": config.strategy | options})

    settings = select_public_settings(config)

    assert "secret" not in str(settings)
    assert settings["pretrained"] is True
    assert settings["strategy.momentum"] == 0.9
    assert settings["rounds"] == config.rounds
