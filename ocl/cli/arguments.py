"""Arguments that several commands take."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer

from ocl.errors import InputError

Item = TypeVar("Item")
Command = Callable[..., None]

# `--config.key=value` looks like an option, and must reach the settings.
TAKES_SETTINGS = {"ignore_unknown_options": True}

Recipe = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A name from `ocl recipes`, or a Python file with get_config().")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the recipe. `ocl plan` lists them all."),
]
Workdir = Annotated[str, typer.Option(metavar="DIR", help="The run folder: new, empty, or the run to resume.")]
Fork = Annotated[
    str | None, typer.Option(metavar="DIR@STEP", help="Start from another run's checkpoint, with its full state.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
EncoderName = Annotated[
    str, typer.Argument(metavar="ENCODER", help="A run folder, DIR@STEP, an export, a .pth file or hf:OWNER/NAME.")
]
Data = Annotated[str, typer.Option(metavar="SOURCE", help="`digits`, an image folder, a TFDS folder or tfds:NAME.")]
Pool = Annotated[Literal["cls", "mean"], typer.Option(help="The features: CLS, or the mean of the patches.")]
ImageSize = Annotated[
    int | None, typer.Option(min=2, max=4096, metavar="N", help="Another input size. The positions are stretched.")
]
Dtype = Annotated[Literal["float32", "bfloat16"], typer.Option(help="bfloat16 is faster on a GPU, and less exact.")]
WhiteLevel = Annotated[
    float | None, typer.Option(min=1e-6, metavar="N", help="The value that is white in pictures of more than 8 bits.")
]
IgnoreLabel = Annotated[
    str, typer.Option(metavar="A,B|none", help="In segmentation: the mask values that are no class.")
]
Soap = Annotated[Path | None, typer.Option(metavar="FILE", help="A projection that `ocl analyze soap` fitted.")]

_MOST_LISTED = 20


def takes_options(group: type, name: str) -> Callable[[Command], Command]:
    """Gives a command each field of a dataclass as an option, in place of its parameter of that `name`."""
    options = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)

        @functools.wraps(command)
        def with_options(**given: Any) -> None:
            gathered = group(**{key: given.pop(key) for key in options})
            command(**given, **{name: gathered})

        parameters = [*(parameter for key, parameter in signature.parameters.items() if key != name), *options.values()]
        parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
        with_options.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate


def listed(given: Sequence[str] | None, flag: str, parse: Callable[[str], Item]) -> list[Item]:
    """The distinct values of an option that may be repeated, or have commas or spaces between them."""
    try:
        values = [*dict.fromkeys(parse(part) for text in given or () for part in text.replace(",", " ").split())]
    except InputError as error:
        raise InputError(f"{flag} is {' '.join(given or ())}: {error}") from None
    if given and not 0 < len(values) <= _MOST_LISTED:
        raise InputError(f"{flag} takes from 1 to {_MOST_LISTED} values, but has {len(values)}.")
    return values


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise InputError(f"{text!r} is not a whole number from 1.")
    return int(text)


def ignored_labels(text: str) -> tuple[int, ...]:
    try:
        return () if text.strip().lower() in ("", "none") else tuple(int(part) for part in text.split(","))
    except ValueError:
        raise InputError(
            f"--ignore-label must be whole numbers with commas between, or none, but is {text!r}."
        ) from None
