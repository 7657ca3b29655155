"""The `ocl` command. A subcommand imports NumPy and JAX only when it runs, so that `--help` is quick."""

import functools
import logging
import os
import sys
import traceback
from typing import Any

import typer

from ocl import __version__
from ocl.cli import analyses, audit, costs, data, encoders, jobs, planning, studies, training
from ocl.cli.arguments import TAKES_SETTINGS
from ocl.errors import UnexpectedError, explain
from ocl.runs.clock import owns_process
from ocl.runs.console import log_ending
from ocl.runs.stalls import StalledError

app = typer.Typer(
    name="ocl",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command(context_settings=TAKES_SETTINGS)(training.pretrain)
app.command(context_settings=TAKES_SETTINGS)(planning.bench)
app.command(context_settings=TAKES_SETTINGS)(planning.plan)
app.command(context_settings=TAKES_SETTINGS)(training.preview)
app.command()(training.recipes)
app.add_typer(data.app)
app.command(context_settings=TAKES_SETTINGS)(jobs.submit)
app.command()(jobs.status)
app.command()(jobs.cancel)
app.command()(costs.ledger)
app.command()(encoders.embed)
app.command("eval", context_settings=TAKES_SETTINGS)(encoders.evaluate)
app.command(context_settings=TAKES_SETTINGS)(encoders.finetune)
app.command()(encoders.export)
app.command(context_settings=TAKES_SETTINGS)(studies.sweep)
app.command()(studies.report)
app.add_typer(analyses.app)
app.command(context_settings=TAKES_SETTINGS)(audit.audit)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ocl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", help="Show the version.", callback=_show_version),
) -> None:
    """Pretrain Vision Transformers with occluded contrastive learning."""


def main() -> None:
    """Runs the command line, and turns any exception into a message and an exit status."""
    token = owns_process.set(True)
    _silence_orbax()
    try:
        app(prog_name="ocl")
    except Exception as error:
        ending = explain(error)
        if isinstance(ending, UnexpectedError):
            traceback.print_exc()
        log_ending(ending)
        if isinstance(ending, StalledError):  # A normal exit would wait for a library's thread that is stuck.
            os._exit(ending.status)
        sys.exit(ending.status)
    finally:
        owns_process.reset(token)


@functools.cache
def _silence_orbax() -> None:
    """Hides Orbax's repetitions of an error that it also raises. These changes are global, so `ocl.api` omits them.

    When one write fails, Orbax logs the error at length and abandons the other writes. An abandoned write that has
    also failed prints a traceback through asyncio's log. An abandoned write in progress finds its event loop closed.
    """
    from absl import logging as absl_logging  # absl must create its own logger, which has a class of its own

    absl_logging.get_absl_logger().setLevel(logging.CRITICAL)
    logging.getLogger("asyncio").addFilter(lambda record: not (record.exc_info and "OCDBT" in str(record.exc_info[1])))
    report = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if not (unraisable.exc_type is RuntimeError and str(unraisable.exc_value) == "Event loop is closed"):
            report(unraisable)

    sys.unraisablehook = hook
