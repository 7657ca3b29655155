"""What `ocl eval` is asked, and the splits that answer it. Nothing here needs JAX."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ocl.data import sources
from ocl.data.examples import Examples, Source
from ocl.data.folder import HELD_OUT_NAMES
from ocl.data.walk import is_clutter
from ocl.encoders.model import Model
from ocl.errors import InputError, suggestion
from ocl.runs.console import log

PROTOCOLS = ("knn", "linear", "segment", "classifier")
_SEVERITY = re.compile(r"(severity|level)?[ _-]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Question:
    data: str
    protocols: tuple[str, ...]
    split: str | None = None
    train_split: str | None = None
    holdout: float | None = None
    labels_per_class: int | None = None
    seed: int = 0
    pool: str = "cls"
    neighbours: int = 20
    tests: tuple[str, ...] = ()
    corruptions: str | None = None
    ignored_labels: tuple[int, ...] = (255,)

    def __post_init__(self) -> None:
        for name in self.protocols:
            if name not in PROTOCOLS:
                raise InputError(
                    f"--protocol must be one of {', '.join(PROTOCOLS)}, but is {name!r}.{suggestion(name, PROTOCOLS)}"
                )
        if len(self.protocols) > 1 and not set(self.protocols) <= {"knn", "linear"}:
            raise InputError("Only knn and linear share their features, and can be asked for together.")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise InputError(f"--holdout must be a share above 0 and below 1, but is {self.holdout}.")
        if self.labels_per_class and self.protocols[0] in ("segment", "classifier"):
            raise InputError(f"--labels-per-class does not apply to the {self.protocols[0]} protocol.")
        if (self.tests or self.corruptions) and self.protocols[0] == "segment":
            raise InputError("--test and --corruptions do not apply to the segment protocol.")


@dataclass(frozen=True)
class TestSet:
    name: str
    examples: Examples
    classes: list[str]
    # Predictions for a second folder are made among its own classes, as ImageNet-A and -R prescribe.
    is_extra: bool = False
    corruption: str | None = None


def choose_splits(
    source: Source, question: Question, model: Model, labelled: bool = True
) -> tuple[Source, str, str | None]:
    """The source, with a holdout if it needs one; the split to learn from; and the one to score, if any."""
    train = sources.training_split(source, question.train_split, "--train-split")
    usual = (name for name in HELD_OUT_NAMES if name in source.splits and name != train)
    held_out = sources.held_out_split(source, train) if labelled else next(usual, None)
    own = _own_holdout(source, model, train)
    needs_holdout = not (question.split or held_out or question.tests or question.corruptions)
    share = question.holdout or (own if question.split is None else None)
    if not share and (needs_holdout or question.split == sources.HOLDOUT):
        share = own or sources.USUAL_HOLDOUT
    if share:
        log.info("Holding out %g%% of the split %s to score on.", 100 * share, train)
        source, held_out = sources.with_holdout(source, train, share), sources.HOLDOUT
    split = sources.named_split(source, question.split, "--split") if question.split else held_out
    if split == train:
        raise InputError(f"--split is {split}, which is the split that the protocol learns from. Name a held-out one.")
    if own is not None and split == sources.HOLDOUT and (share or 0) > own:
        log.warning("The encoder was trained on some of these held-out images: its run had data.holdout=%g.", own)
    return source, train, split


def classifier_split(source: Source, question: Question, model: Model) -> tuple[Source, str]:
    """A classifier learns nothing here, so a source that it was not trained on can be scored whole."""
    if question.split not in (None, sources.HOLDOUT):
        return source, sources.named_split(source, question.split, "--split")
    if len(source.splits) == 1 and not (question.holdout or question.split):
        (only,) = source.splits
        if not _own_holdout(source, model, only):
            return source, only
    source, _, split = choose_splits(source, question, model)
    if split is None:
        raise InputError(f"{question.data} has no held-out split with labels. Name one with --split.")
    return source, split


def extra_tests(question: Question) -> list[TestSet]:
    """The folders of `--test`, then those of `--corruptions`: a folder for each, with one for each severity or not."""
    tests = [_test_set(name, name) for name in question.tests]
    if question.corruptions is None:
        return tests
    root = sources.locate(question.corruptions)
    corruptions = _folders(root) if root else []
    if not corruptions:
        raise InputError(f"--corruptions must hold a folder for each corruption, but {question.corruptions} has none.")
    for corruption in corruptions:
        levels = _folders(corruption)
        by_severity = levels and all(_SEVERITY.fullmatch(level.name) and _folders(level) for level in levels)
        for folder in levels if by_severity else [corruption]:
            tests.append(_test_set(str(folder), str(folder.relative_to(corruption.parent)), corruption.name))
    return tests


def _test_set(place: str, name: str, corruption: str | None = None) -> TestSet:
    source = sources.open_source(place)
    split = sources.held_out_split(source, "") or sources.training_split(source, None, name)
    check_labelled(source, split, place)
    return TestSet(name, source.splits[split], list(source.classes), True, corruption)


def check_labelled(source: Source, split: str, name: str) -> None:
    if not sources.has_labels(source.splits[split]):
        raise InputError(f"The split {split} of {name} has no labels. Put its images in a folder for each class.")


def _folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not is_clutter(path.name))


def _own_holdout(source: Source, model: Model, split: str) -> float | None:
    """The share that the encoder's run held out, if it trained on this same split, wherever that lies now."""
    record = model.run.record() if model.run else None
    if model.run is None or record is None or record.settings.data.split != split:
        return None
    index = model.run.read_index("data") or {}
    same = all(np.array_equal(index.get(name, ()), array) for name, array in source.index.items())
    is_digits = record.settings.data.source == "digits"
    return record.settings.data.holdout if same and is_digits == (not source.index) else None
