"""Finding a recipe and applying overrides to it."""

import copy
import dataclasses
import os
import runpy
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from ocl.config.settings import OCL, ObjectiveSettings, Settings, flatten, nest
from ocl.config.validate import resolve
from ocl.config.values import checked, parse_overrides
from ocl.errors import InputError, suggestion


def shipped_recipes(kind: str = "") -> dict[str, Path]:
    """Those for pretraining, or those in a folder of their own, such as `transfer`."""
    folder = Path(str(resources.files("ocl.configs"))) / kind
    return {path.stem: path for path in sorted(folder.glob("[a-z]*.py"))}


def summary(recipe: Path) -> str:
    """The first line of a recipe's docstring."""
    return runpy.run_path(str(recipe))["__doc__"].splitlines()[0]


def defaults() -> ConfigDict:
    """Every setting at its default: where a recipe starts. Assigning to an unknown key is an error."""
    return _complete({})


class _ForObjective(NamedTuple):
    """An operation on a reference to `objective.name`: the recipe's value, or else the other objective's default."""

    key: str
    given: ObjectiveSettings
    args: tuple[()] = ()

    def fn(self, name: str) -> Any:
        return getattr(self.given if name == self.given.name else ObjectiveSettings.defaults(name), self.key)


def _complete(values: Mapping[str, Any]) -> ConfigDict:
    """Defaults fill the gaps. The objective's settings follow its name, until a value is assigned to them."""
    tree = nest(values)
    named = tree.pop("objective", {})
    objective = dataclasses.replace(ObjectiveSettings.defaults(named.get("name", OCL)), **named)
    name = FieldReference(objective.name, object)
    references = {key: FieldReference(name, object, _ForObjective(key, objective)) for key in vars(objective)}
    config = ConfigDict(nest(Settings().flat()) | {"objective": references | {"name": name}}, type_safe=False).lock()
    config.update(tree)
    return config


def load_recipe(recipe: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, Any] = ()) -> ConfigDict:
    """A shipped recipe, or a Python file with `get_config()`, as a complete ConfigDict.

    `overrides` are `"key=value"` strings, as on the command line, or a mapping from dotted keys to values.
    """
    if isinstance(overrides, Mapping):
        changes = {key: checked(key, value) for key, value in flatten(overrides).items()}
    else:
        changes = parse_overrides([overrides] if isinstance(overrides, str) else overrides)
    return configure(find_recipe(recipe, shipped_recipes()), changes, {})


def configure(recipe: Path, changes: dict[str, Any], base: Mapping[str, Any]) -> ConfigDict:
    """The recipe with checked `changes` over it, and with `base` for what it leaves out."""
    if changes.get("train.epochs") is not None:
        if changes.get("train.steps") is not None:
            raise InputError("train.epochs and train.steps both set the length of the run: give one of them.")
        changes["train.steps"] = None
        changes.setdefault("train.min_steps", None)

    # The overrides go into the recipe's own ConfigDict, so that what it derives from references follows.
    own = _run(recipe).unlock()
    own_name = _given(own).get("objective.name", OCL)
    with own.ignore_type():
        own.update(nest(changes))
    given = {**base, **_given(own)}
    if changes.get("objective.name", own_name) != own_name:  # the recipe's values were meant for its own objective
        given = {key: value for key, value in given.items() if key in changes or not key.startswith("objective.")}
    config = _complete({key: checked(key, value) for key, value in given.items()})
    config.objective.update(nest(changes).get("objective", {}))  # as assigned values, which outlast a change of name
    return config


def load_settings(recipe: str, overrides: Sequence[str]) -> Settings:
    return resolve(load_recipe(recipe, overrides))


def _given(config: ConfigDict) -> dict[str, Any]:
    """The values by dotted key. A recipe may leave the source to whoever uses it."""
    return {key: value for key, value in flatten(config.to_dict()).items() if (key, value) != ("data.source", "")}


def find_recipe(recipe: str | os.PathLike[str], shipped: Mapping[str, Path]) -> Path:
    path = shipped.get(str(recipe), Path(recipe).expanduser())
    if not path.is_file():
        raise InputError(
            f"{recipe} is neither a shipped recipe ({', '.join(shipped)}) nor a Python file."
            + suggestion(str(recipe), shipped)
        )
    return path


def _run(recipe: Path) -> ConfigDict:
    try:
        get_config = runpy.run_path(str(recipe)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        cause = " ".join(str(error).split())
        raise InputError(f"The recipe {recipe} raised {type(error).__name__}: {cause}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"The recipe {recipe} must define get_config(), which returns a ConfigDict.")
    return copy.deepcopy(config) if isinstance(config, ConfigDict) else ConfigDict(dict(config))
