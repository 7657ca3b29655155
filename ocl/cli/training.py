"""`ocl pretrain`, `preview` and `recipes`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ocl.cli.arguments import Fork, Json, Overrides, Recipe, Workdir
from ocl.cli.output import print_json, print_result, print_table, standard_output_kept_clear

if TYPE_CHECKING:
    from ocl.config.settings import Settings
    from ocl.runs.folder import RunFolder


def pretrain(
    recipe: Recipe, workdir: Workdir, overrides: Overrides = None, fork: Fork = None, json: Json = False
) -> None:
    """Train an encoder. The same command resumes it."""
    from ocl.config.recipes import load_settings
    from ocl.runs.folder import RunFolder

    with standard_output_kept_clear():
        settings = load_settings(recipe, overrides or [])
    train_here(settings, RunFolder(workdir), fork, json)


def train_here(settings: "Settings", run: "RunFolder", fork: str | None, json: bool) -> None:
    from ocl.api import run_attempt
    from ocl.cluster.member import Member
    from ocl.runs.clock import Clock, process_age

    with standard_output_kept_clear():
        result = run_attempt(settings, run, fork, Clock(process_age()))
    if Member.from_environment().leads:
        print_json(result) if json else print_result(result)


def preview(
    recipe: Recipe,
    out: Annotated[Path, typer.Option(metavar="PNG", help="The picture to write.")],
    overrides: Overrides = None,
    count: Annotated[int, typer.Option(min=1, max=256, help="How many images to show.")] = 8,
    workdir: Annotated[
        str | None, typer.Option(metavar="DIR[@STEP]", help="For MAE: the run whose weights make the reconstructions.")
    ] = None,
    json: Json = False,
) -> None:
    """Draw the first training images beside their two views, or beside MAE's reconstructions."""
    from ocl.config.recipes import load_settings

    with standard_output_kept_clear():
        settings = load_settings(recipe, overrides or [])
    from ocl.preview import preview as draw

    drawn = draw(settings, out.expanduser(), count, workdir)
    print_json({"out": str(out), "images": drawn}) if json else print(f"Drew {drawn} images and their views in {out}")


def recipes(json: Json = False) -> None:
    """List the shipped recipes: those for pretraining, those that train a classifier, and the studies."""
    from ocl.config.recipes import shipped_recipes, summary

    kinds = map(shipped_recipes, ("", "transfer", "studies"))
    summaries = {name: summary(path) for kind in kinds for name, path in kind.items()}
    print_json(summaries) if json else print_table(summaries.items())
