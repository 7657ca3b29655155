"""A page that holds all that it shows, and the figures on it."""

import base64
import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ocl import __version__
from ocl.errors import InputError
from ocl.runs.console import cost_in_words, duration, hours
from ocl.runs.files import write_atomically

_DISTINCT_COLOURS = 7
_COLUMNS = 3
_LEGEND_COLUMNS = 5
_STYLE: Any = {
    "text.parse_math": False,  # a level may have dollar signs in it
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse the default, Type 3
    "svg.hashsalt": "ocl",
    # Okabe and Ito's colours, which stay apart with any colour vision.
    "axes.prop_cycle": "cycler(color=['#0072B2', '#E69F00', '#009E73', '#D55E00', '#CC79A7', '#56B4E9', '#000000'])",
}


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Figures are made and saved within this block, whatever the user's own matplotlibrc says."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def panels(rows: int, columns: int, width: float = 4.2) -> tuple[Figure, Any]:
    figure = Figure((width * columns + 1, 3.1 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def grid_of_panels(count: int, height: float = 3.1) -> tuple[Figure, Any]:
    """In rows of three, as a flat array."""
    rows = -(-count // _COLUMNS)
    figure, axes = panels(rows, min(count, _COLUMNS), width=3.1)
    figure.set_figheight(height * rows)
    for axis in axes.flat[count:]:
        axis.set_visible(False)
    return figure, axes.flat[:count]


def legend_above(figure: Figure, looks: Sequence[tuple[str, dict[str, Any]]]) -> Figure:
    """In as many columns as fit. The figure grows by its height."""
    lines, names = [Line2D([], [], **style) for _, style in looks], [name for name, _ in looks]
    for columns in range(_LEGEND_COLUMNS, 0, -1):
        legend = figure.legend(lines, names, loc="outside upper center", ncols=columns)
        width, height = (dots / figure.dpi for dots in legend.get_window_extent().size)
        if width < 0.97 * figure.get_figwidth() or columns == 1:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + height)
    return figure


def colour_of(level: int, levels: int) -> Any:
    return f"C{level}" if levels <= _DISTINCT_COLOURS else matplotlib.colormaps["turbo"]((level + 0.5) / levels)


def brief(text: str, most: int = 20) -> str:
    """For a figure. SVG can hold neither control characters nor the stray bytes of a file's name."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    return text if len(text) <= most else f"…{text[1 - most :]}"


def saved(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, metadata={"CreationDate" if kind == "pdf" else "Date": None})
    return buffer.getvalue()


def render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ocl.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"hours": hours, "duration": duration, "cost": cost_in_words, "inline": _inline}
    return environment.get_template(template).render(version=__version__, **values).encode(errors="replace")


def write_files(place: Path, files: Mapping[str, bytes]) -> None:
    try:
        place.mkdir(parents=True, exist_ok=True)
        for name, contents in files.items():
            write_atomically(place / name, contents)
    except OSError as error:
        raise InputError(
            f"Cannot write the report in {place}: {error.strerror}. --out names another folder."
        ) from error


def _inline(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(saved(figure, "svg")).decode()
