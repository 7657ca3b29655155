"""`ocl eval` and `finetune`."""

from typing import Annotated, Any

import typer

from ocl.cli.arguments import (
    Data,
    Dtype,
    EncoderName,
    IgnoreLabel,
    ImageSize,
    Json,
    Overrides,
    Pool,
    Soap,
    WhiteLevel,
    Workdir,
    ignored_labels,
)
from ocl.cli.encoders import open_encoder
from ocl.cli.job_options import JobOptions, submit_job, takes_job_options
from ocl.cli.output import print_json, print_skipped, print_table, score_in_words, standard_output_kept_clear
from ocl.cli.training import train_here
from ocl.errors import InputError

TransferRecipe = Annotated[
    str | None, typer.Option(metavar="NAME", help="A name from `ocl recipes`, or a Python file. Default: by width.")
]
FewLabels = Annotated[int | None, typer.Option(min=1, metavar="N", help="Learn from this many images of each class.")]
Holdout = Annotated[float | None, typer.Option(metavar="SHARE", help="Score on this share of each training class.")]


def _name(text: str) -> Any:
    return typer.Option(metavar="NAME", help=text)


@takes_job_options
def finetune(
    encoder: EncoderName,
    data: Data,
    workdir: Workdir,
    overrides: Overrides = None,
    recipe: TransferRecipe = None,
    labels_per_class: FewLabels = None,
    holdout: Holdout = None,
    json: Json = False,
    *,
    job: JobOptions,
) -> None:
    """Train an encoder and a classifier on labelled images. The same command resumes it.

    With init=none, the same ViT trains from scratch. With --on, it runs as a job, as in `ocl submit`.
    """
    flags = {"data.labels_per_class": labels_per_class, "data.holdout": holdout}
    _train("finetune", encoder, data, workdir, recipe, flags, overrides or [], job, json)


@takes_job_options
def evaluate(
    encoder: EncoderName,
    data: Data,
    overrides: Overrides = None,
    protocol: Annotated[
        str, typer.Option(metavar="knn|linear|segment|classifier", help="knn,linear does both in one pass.")
    ] = "knn",
    split: Annotated[str | None, _name("The split to score. Default: the held-out one.")] = None,
    train_split: Annotated[str | None, _name("The split to learn from. Default: train.")] = None,
    holdout: Holdout = None,
    labels_per_class: FewLabels = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses those images.")] = 0,
    test: Annotated[
        list[str] | None, typer.Option(metavar="DIR", help="Another test folder, with some of the classes. Repeatable.")
    ] = None,
    corruptions: Annotated[str | None, typer.Option(metavar="DIR", help="A test folder for each corruption.")] = None,
    pool: Pool = "cls",
    neighbours: Annotated[int, typer.Option(min=1, max=1000, help="knn and segment: how many vote.")] = 20,
    ignore_label: IgnoreLabel = "255",
    soap: Soap = None,
    image_size: ImageSize = None,
    white_level: WhiteLevel = None,
    dtype: Dtype = "float32",
    full: Annotated[bool, typer.Option("--full", help="linear: MAE's protocol, as a run in --workdir.")] = False,
    workdir: Annotated[str | None, typer.Option(metavar="DIR", help="With --full: the run folder.")] = None,
    json: Json = False,
    *,
    job: JobOptions,
) -> None:
    """Score an encoder. Settings and the options of a job apply to --full alone."""
    protocols = tuple(dict.fromkeys(name.strip().lower() for name in protocol.split(",")))
    if soap and (full or "classifier" in protocols):
        raise InputError(
            "--soap is for knn, segment and the quick linear probe: a trained head expects its own features."
        )
    if full:
        quick_only = test or corruptions or pool != "cls"
        if protocols != ("linear",) or workdir is None or quick_only:
            raise InputError(
                "--full goes with --protocol linear and --workdir DIR, and reads CLS. To score other test folders, "
                "give that DIR to `ocl eval --protocol classifier`."
            )
        flags: dict[str, Any] = {"data.labels_per_class": labels_per_class, "data.holdout": holdout}
        flags |= {
            "seed": seed or None,
            "data.white_level": white_level,
            "model.dtype": None if dtype == "float32" else dtype,
        }
        flags |= {"data.split": train_split, "eval.split": split, "data.image_size": image_size}
        return _train("linear", encoder, data, workdir, None, flags, overrides or [], job, json)
    if overrides or workdir or job.asked_for:
        given = overrides[0] if overrides else "--workdir" if workdir else "An option of a job"
        raise InputError(f"{given} is not an option of this protocol. Only --protocol linear --full trains as a run.")

    from ocl.evaluate.question import Question
    from ocl.runs.clock import Clock, process_age

    clock, ignored = Clock(process_age()), ignored_labels(ignore_label)
    chosen = split, train_split, holdout, labels_per_class, seed, pool, neighbours
    question = Question(data, protocols, *chosen, tuple(test or ()), corruptions, ignored)
    from ocl.evaluate.protocols import evaluate as score

    with standard_output_kept_clear():
        results = score(open_encoder(encoder, data, image_size, white_level, dtype, soap), question, clock)
    print_json(results[0] | ({"results": results} if len(results) > 1 else {})) if json else _print_scores(results)


def _train(
    objective: str,
    encoder: str,
    data: str,
    workdir: str,
    recipe: str | None,
    flags: dict[str, Any],
    overrides: list[str],
    job: JobOptions,
    json: bool,
) -> None:
    from ocl.runs.folder import RunFolder
    from ocl.transfer import classifier_settings

    run, as_settings = RunFolder(workdir), [f"{key}={value}" for key, value in flags.items() if value is not None]
    with standard_output_kept_clear():
        begun = record.settings if (record := run.record()) else None
        settings = classifier_settings(objective, encoder, data, recipe, [*as_settings, *overrides], begun)
    submit_job(job, settings, run, json) if job.asked_for else train_here(settings, run, None, json)


def _print_scores(results: list[dict[str, Any]]) -> None:
    from ocl.runs.console import cost_in_words

    first, rows = results[0], []
    for result in results:
        others = [test for test in result.get("tests", []) if test["split"] != result["split"]]
        rows += [(result["protocol"], score_in_words(score)) for score in [result, *others]]
        if "mean_corruption_top1" in result:
            rows.append(
                (result["protocol"], f"{result['mean_corruption_top1']:.1f}% top-1, the mean of the corruptions")
            )
    if "train_examples" in first:
        rows.append(("Learnt from", f"{first['train_examples']:,} images of the split {first['train_split']}"))
    rows.append(("Cost", f"{cost_in_words(first['cost'])}, on {first['cost']['device_kinds'][0]}"))
    rows.append(("The encoder's", cost_in_words(first["encoder_cost"]) if first["encoder_cost"] else "unknown"))
    print_table(rows)
    print_skipped(first["skipped"])
