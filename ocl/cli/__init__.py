"""The `ocl` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
import traceback

import typer

from ocl import __version__
from ocl.cli import analyses, audit, costs, data, encoders, jobs, planning, scoring, studies, training
from ocl.cli.arguments import TAKES_SETTINGS
from ocl.errors import UnexpectedError, explain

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
app.command("eval", context_settings=TAKES_SETTINGS)(scoring.evaluate)
app.command(context_settings=TAKES_SETTINGS)(scoring.finetune)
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
    try:
        app(prog_name="ocl")
    except Exception as error:
        from ocl.runs.console import log_ending

        ending = explain(error)
        if isinstance(ending, UnexpectedError):
            traceback.print_exc()
        log_ending(ending)
        sys.exit(ending.status)
