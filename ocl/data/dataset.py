"""A run's data: the examples that it trains on, those that it is scored on, and proof that they are unchanged."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl.config.settings import RETRY_SECONDS, Settings
from ocl.data import sources
from ocl.data.examples import Examples, Index, Source, Subset, spread
from ocl.data.order import epoch_order
from ocl.data.reading import fetch, in_threads
from ocl.data.survey import SAMPLE, with_pixel_format
from ocl.errors import DamagedError, InputError

UNREADABLE = "-"


@dataclass(frozen=True)
class Probe:
    """The images that a monitor scores. Without a bank they have no labels."""

    whole: Examples
    queries: Examples  # a sample of those
    split: str
    whole_bank: Examples | None
    bank: Examples | None  # a sample of that


@dataclass(frozen=True)
class Dataset:
    settings: Settings  # with the automatic choices about the data made
    source: Source

    @classmethod
    def open(cls, settings: Settings, index: Index | None = None, surveyed: bool = False) -> "Dataset":
        """`surveyed` says that the settings are those of a run which has already looked at this data."""
        data = settings.data
        source = sources.open_source(data.source, index)
        split = sources.training_split(source, data.split, "data.split")
        if data.holdout:
            source = sources.with_holdout(source, split, data.holdout, index)
        if settings.supervised:
            sources.check_can_teach(source, split, data.source)
        if data.labels_per_class or (settings.supervised and source.labels_are_listed):
            source = sources.with_few_labels(source, split, data.labels_per_class, settings.seed, index)
        settings = settings.replace({"data.split": split})
        return cls(settings if surveyed else with_pixel_format(settings, source.splits[split]), source)

    @property
    def train(self) -> Examples:
        return self.source.splits[str(self.settings.data.split)]

    def fingerprint(self) -> dict[str, Any]:
        """The number of training examples, a digest of each in an even sample, and the classes of a classifier."""
        sample = digests(spread(self.train, SAMPLE), self.settings.data.retry_seconds)
        classes = {"classes": list(self.source.classes)} if self.settings.supervised else {}
        return {"examples": len(self.train), "sample": " ".join(sample), **classes}

    def check_unchanged(self, saved: dict[str, Any], damaged: Collection[str]) -> None:
        """Files that the run has named as `damaged` may have been repaired or deleted since."""
        if len(self.train) != saved["examples"]:
            raise InputError(f"It has {len(self.train)} images to train on, and had {saved['examples']}.")
        now, sample = self.fingerprint(), spread(self.train, SAMPLE)
        if now.get("classes") != saved.get("classes"):
            raise InputError("Its classes have changed.")
        for position, (new, old) in enumerate(zip(now["sample"].split(), saved["sample"].split(), strict=True)):
            if new != old and sample.path(position) not in damaged:
                change = "cannot be read" if new == UNREADABLE else "has other contents"
                raise InputError(f"{sample.name(position)} {change}.")

    @property
    def separate_eval_source(self) -> str | None:
        """`eval.source`, unless it is the training source, whose training images must not be scored."""
        name = self.settings.eval.source
        return name if name and sources.locate(name) != sources.locate(self.settings.data.source) else None

    def probe(self, other: Source | None) -> Probe:
        """What to monitor on: a held-out split of `other`, the separate `eval.source`, or else of this source."""
        source, bank, wanted = other or self.source, str(self.settings.data.split), self.settings.eval.split
        if other:
            bank = sources.training_split(source, None, "eval.source")
            if not sources.has_labels(source.splits[bank]):
                raise InputError(f"eval.source ({self.settings.eval.source}) has no labels to score with.")
            if wanted in (None, sources.HOLDOUT) and not sources.held_out_split(source, bank):
                source = sources.with_holdout(source, bank, sources.USUAL_HOLDOUT)
        split = sources.named_split(source, wanted, "eval.split") if wanted else sources.held_out_split(source, bank)
        if split == bank:
            raise InputError(f"eval.split is {split}, which is the training split. Name a held-out one.")
        labelled = split and all(sources.has_labels(source.splits[name]) for name in (split, bank))
        if wanted and not labelled:
            raise InputError(f"eval.split is {split}, but it or the split {bank} has no labels to score with.")
        monitor, whole = self.settings.monitor, source.splits[split or bank]
        if self.settings.eval.at_end and not self.settings.supervised:
            _check_can_score(source, bank, split if labelled else None, self.settings.eval.source if other else None)
        voters = source.splits[bank] if labelled else None
        sample = voters and _capped(voters, monitor.bank_size)
        return Probe(whole, _capped(whole, monitor.query_size), split or bank, voters, sample)


def digests(examples: Examples, retry_seconds: float = RETRY_SECONDS) -> Iterator[str]:
    def digest(position: int) -> str:
        try:
            return hashlib.sha256(bytes(fetch(examples, position, retry_seconds).image)).hexdigest()[:8]
        except DamagedError:
            return UNREADABLE

    return in_threads(digest, range(len(examples)))


def _check_can_score(source: Source, bank: str, split: str | None, name: str | None) -> None:
    if split is None:
        raise InputError(
            "There is nothing to score on: the data has no held-out split with labels. Set data.holdout=0.2 if it "
            "has classes, or else eval.source to a labelled set."
        )
    if source.labels_are_listed:
        known, asked = (source.splits[part].labels() for part in (bank, split))
        unknown = [source.classes[label] for label in np.setdiff1d(asked, known) if label >= 0]
        sources.check_known(unknown, f"The split {split} of {name or 'the source'}", f"its split {bank}")


def _capped(examples: Examples, most: int) -> Examples:
    """A random sample that is the same in every run."""
    return Subset(examples, np.sort(epoch_order(0, 1, len(examples))[:most]))
