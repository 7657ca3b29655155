"""Where and how a job runs: the options of `ocl submit`, and the profile files that keep them."""

import dataclasses
import datetime
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ocl.errors import InputError, suggestion
from ocl.runs.files import write_atomically

_MOST = 65_535


def _option(kind: type, only_on: str | None = None, default: Any = None, least: int = 1) -> Any:
    metadata = {"kind": kind, "only_on": only_on, "least": least}
    return field(default=() if kind is tuple else default, metadata=metadata)


@dataclass(frozen=True)
class Placement:
    on: str = _option(str)
    setup: tuple[str, ...] = _option(tuple)
    python: str | None = _option(str)
    port: int | None = _option(int)
    max_restarts: int = _option(int, default=2, least=0)

    processes: int = _option(int, "local", default=1)

    hosts: tuple[str, ...] = _option(tuple, "ssh")
    ssh_option: tuple[str, ...] = _option(tuple, "ssh")

    nodes: int = _option(int, "slurm", default=1)
    gpus_per_node: int | None = _option(int, "slurm", least=0)
    cpus_per_gpu: int | None = _option(int, "slurm")
    mem_per_gpu: str | None = _option(str, "slurm")
    partition: str | None = _option(str, "slurm")
    account: str | None = _option(str, "slurm")
    time: str | None = _option(str, "slurm")
    save_seconds: int | None = _option(int, "slurm")
    sbatch: tuple[str, ...] = _option(tuple, "slurm")

    tpu: str | None = _option(str, "tpu")
    zone: str | None = _option(str, "tpu")
    project: str | None = _option(str, "tpu")


_OPTIONS = {item.name: item.metadata for item in dataclasses.fields(Placement)}


def choose(flags: Mapping[str, Any], profile: str | None) -> Placement:
    """The profile's options with the flags over them. Set-up lines and repeated options add up."""
    given = {name: _checked(name, flags[name], _flag(name)) for name in _OPTIONS if flags.get(name) is not None}
    options = _read_profile(profile) if profile else {}
    for name, value in given.items():
        options[name] = options.get(name, ()) + value if isinstance(value, tuple) and name != "hosts" else value
    if "on" not in options:
        raise InputError("Say where the job runs: --on local, ssh, slurm or tpu.")
    is_known = any(option["only_on"] == options["on"] for option in _OPTIONS.values())  # if not, that is the error
    for name in given:
        if is_known and _OPTIONS[name]["only_on"] not in (None, options["on"]):
            raise InputError(f"{_flag(name)} is for --on {_OPTIONS[name]['only_on']}, not --on {options['on']}.")
    return Placement(**options)


def save_profile(name: str, placement: Placement) -> Path:
    path, unset = _profile_path(name), Placement()
    chosen = {key: value for key, value in vars(placement).items() if value != getattr(unset, key)}
    # JSON's strings, numbers and lists are TOML's too.
    text = "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in chosen.items())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())
    except OSError as error:
        raise InputError(f"Cannot write the profile {path}: {error.strerror}.") from error
    return path


def _profile_path(name: str) -> Path:
    if "/" in name or name.endswith(".toml"):
        return Path(name).expanduser()
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "ocl" / f"{name}.toml"


def _read_profile(name: str) -> dict[str, Any]:
    path = _profile_path(name)
    try:
        saved = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the profile {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"The profile {path} is not TOML in UTF-8: {error}. Text goes in quotes.") from error
    options = {}
    for key, value in saved.items():
        option = key.lower().replace("-", "_")
        if option not in _OPTIONS:
            raise InputError(f"The profile {path} has an unknown option, {key}.{suggestion(option, _OPTIONS)}")
        options[option] = _checked(option, value, f"{key} in {path}")
    return options


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _checked(name: str, value: Any, where: str) -> Any:
    kind, least = _OPTIONS[name]["kind"], _OPTIONS[name]["least"]
    if kind is int:
        if not str(value).strip().isdecimal() or not least <= int(value) <= _MOST:
            raise InputError(f"{where} must be a whole number from {least} to {_MOST}, but is {value!r}.")
        return int(value)
    items = value if kind is tuple and isinstance(value, list | tuple) else [value]
    # TOML reads `time = 12:00:00` as a time of day, and `account = 1234` as a number.
    if not all(type(item) in (str, int, datetime.time) for item in items):
        raise InputError(f"{where} must be {'a list of ' * (kind is tuple)}text, but is {value!r}.")
    texts = tuple(str(item).strip() for item in items)
    if name == "hosts":
        return tuple(" ".join(texts).replace(",", " ").split())
    if name != "setup" and any(not text or "\n" in text or "\r" in text for text in texts):
        raise InputError(f"{where} must be one line of text, but is {value!r}.")
    return texts if kind is tuple else texts[0].lower() if name == "on" else texts[0]
