import pytest
from pydantic import ValidationError

from fedmaf_flwr.config.overrides import (
    format_overrides,
    format_validation_error,
    resolve_repeated_keys,
)
from fedmaf_flwr.config.schema import SplitSettings
from fedmaf_flwr.errors import InputError


def test_format_validation_error_prefix_is_on_every_key():
    with pytest.raises(ValidationError) as raised:
        SplitSettings.model_validate({"seed": -1, "shuffle": 1, "file": None, "folds": None})
    lines = format_validation_error(raised.value, "split.").splitlines()
    assert {line.split("'")[1] for line in lines} == {
        "split.seed=-1",
        "split.shuffle",
        "split.fold",
    }


def test_format_overrides_nested_settings_become_dotted_keys():
    settings = {"train": {"epochs": 2}, "without": ["image", "pass1"], "patience": None}
    assert format_overrides(settings) == ["train.epochs=2", "without=image,pass1", "patience=null"]


def test_format_overrides_cyclic_settings_raise_input_error():
    settings = {}
    settings["train"] = settings
    with pytest.raises(InputError, match="nested too deeply"):
        format_overrides(settings)


def test_resolve_repeated_keys_replaced_scalar_is_reported(capsys):
    overrides = ["rounds=3", "sites=2", "sites=2", "rounds=4"]
    assert resolve_repeated_keys(overrides) == ["rounds=4", "sites=2"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "'rounds' is given twice, as '3' and as '4'" in warning


@pytest.mark.parametrize(
    ("key", "remedy"), [("without", "without=a,b"), ("labels", "takes one file")]
)
def test_resolve_repeated_keys_two_lists_or_files_are_refused(key, remedy):
    with pytest.raises(InputError, match=remedy):
        resolve_repeated_keys([f"{key}=a", f"{key}=b"], quiet=True)
