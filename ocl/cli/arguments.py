"""Arguments that several commands take."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import typer

from ocl.errors import InputError

Item = TypeVar("Item")

# `--config.key=value` looks like an option, but must be passed on as an override.
TAKES_SETTINGS = {"ignore_unknown_options": True}

Recipe = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A name from `ocl recipes`, or a Python file with get_config().")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that override the recipe. `ocl plan` lists them all."),
]
EncoderName = Annotated[
    str, typer.Argument(metavar="ENCODER", help="A run folder, DIR@STEP, an export, a .pth file or hf:OWNER/NAME.")
]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="A run's or a study's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_MOST_LISTED = 20


def text_option(metavar: str, help: str) -> Any:
    """Declares an option whose value the help shows as `metavar`."""
    return typer.Option(metavar=metavar, help=help)


def number_option(least: float, most: float | None, help: str) -> Any:
    """Declares an option whose value is a number from `least` to `most`."""
    return typer.Option(min=least, max=most, metavar="N", help=help)


def listed(given: Sequence[str] | None, flag: str, parse: Callable[[str], Item]) -> list[Item]:
    """Returns the distinct values of an option that may be repeated, or have commas or spaces between its values."""
    try:
        values = [*dict.fromkeys(parse(part) for text in given or () for part in text.replace(",", " ").split())]
    except InputError as error:
        raise InputError(f"{flag} is {' '.join(given or ())}: {error}") from None
    if given and not 0 < len(values) <= _MOST_LISTED:
        raise InputError(f"{flag} takes from 1 to {_MOST_LISTED} values, but has {len(values)}.")
    return values


def positive(text: str) -> int:
    """Parses a whole number of at least 1."""
    if not (text.isdecimal() and int(text)):
        raise InputError(f"{text!r} is not a whole number from 1.")
    return int(text)
