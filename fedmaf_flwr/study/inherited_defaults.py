"""The defaults of the release that started a study.

A run's name is a digest of its settings. If a newer release's defaults applied, a study would
train its finished runs again, or mix old and new behaviour in one table.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from fedmaf_flwr.config.overrides import format_overrides, parse_override
from fedmaf_flwr.config.schema import Config, FrozenModel, flatten_settings
from fedmaf_flwr.errors import InputError
from fedmaf_flwr.orchestration.plan import PLAN_FILE
from fedmaf_flwr.storage.formats import read_json

# In run format 1 the tuned recipe decayed over this many rounds, whatever `rounds` was.
_FORMAT_1_DECAY_ROUNDS = 30


class InheritedDefaults(FrozenModel):
    # The settings added since the study's runs were made, at the values that those runs imply.
    settings: dict[str, Any] = Field(default_factory=dict)
    recipes: tuple[str, ...] = ()  # The recipes of those runs. Others take today's defaults.
    fixed_schedules: tuple[tuple[str, int], ...] = ()  # (recipe, rounds) with format 1's decay.

    def include_stored_runs(self, runs_directory: Path) -> Self:
        """Return a copy that also covers the runs of earlier releases in `runs_directory`."""
        settings, recipes = dict(self.settings), set(self.recipes)
        fixed_schedules = set(self.fixed_schedules)
        for plan_path in runs_directory.glob(f"*/{PLAN_FILE}"):
            # A damaged run reports its own error if the study needs it.
            with suppress(InputError, KeyError, TypeError, ValueError):
                document = read_json(plan_path)
                config = Config.model_validate(document["config"])
                stored_keys = flatten_settings(document["config"]).keys()
                values = flatten_settings(config.model_dump(mode="json"))
                if added_keys := values.keys() - stored_keys:
                    settings |= {key: values[key] for key in sorted(added_keys)}
                    recipes.add(config.recipe)
                if document["format"] == 1 and config.train.decay_rounds == _FORMAT_1_DECAY_ROUNDS:
                    fixed_schedules.add((config.recipe, config.rounds))
        return type(self)(
            settings=settings,
            recipes=tuple(sorted(recipes)),
            fixed_schedules=tuple(sorted(fixed_schedules)),
        )

    def select_overrides(
        self, config: Config, overrides: Mapping[str, str], *, for_any_recipe: bool = False
    ) -> dict[str, str]:
        """Return the overrides that restore the earlier defaults in `config`.

        A key that the user's `overrides` set is left alone. Unless `for_any_recipe` is set, so is
        a recipe that no earlier run used.
        """
        if config.initial_model:  # Its network settings are adopted, and are not defaults.
            return {}
        values = flatten_settings(config.model_dump(mode="json"))
        defaults = dict(self.settings) if for_any_recipe or config.recipe in self.recipes else {}
        follows_rounds = config.train.decay_rounds == config.rounds
        if follows_rounds and (config.recipe, config.rounds) in self.fixed_schedules:
            defaults["train.decay_rounds"] = _FORMAT_1_DECAY_ROUNDS
        changed = {
            key: value
            for key, value in defaults.items()
            if key in values and key not in overrides and values[key] != value
        }
        return dict(map(parse_override, format_overrides(changed)))
