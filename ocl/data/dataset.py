"""A run's data: the examples that it trains on, those that it is scored on, and proof that they are unchanged."""

import dataclasses
import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ocl.config.settings import Settings
from ocl.data import sources
from ocl.data.decode import read_image
from ocl.data.examples import Examples, Index, Source, Subset, spread
from ocl.data.order import epoch_order
from ocl.errors import InputError

SAMPLE = 256  # examples that stand for the whole set
EVAL_HOLDOUT = 0.2

# ImageNet's statistics, and their averages for grey images.
_MEAN = {3: (0.485, 0.456, 0.406), 1: (0.449,)}
_STD = {3: (0.229, 0.224, 0.225), 1: (0.226,)}


@dataclass(frozen=True)
class Probe:
    """The images that a monitor embeds. Without a bank they have no labels to score."""

    queries: Examples
    split: str
    bank: Examples | None = None


@dataclass(frozen=True)
class Dataset:
    settings: Settings  # with the automatic choices about the data made
    source: Source

    @classmethod
    def open(cls, settings: Settings, index: Index | None = None) -> "Dataset":
        data = settings.data
        source = sources.open_source(data.source, index)
        split = sources.training_split(source, data.split, "data.split")
        if data.holdout:
            source = sources.with_holdout(source, split, data.holdout, index)
        channels = data.channels or _channels(source.splits[split])
        return cls(with_statistics(settings.replace({"data.split": split}), channels), source)

    @property
    def train(self) -> Examples:
        return self.source.splits[str(self.settings.data.split)]

    def fingerprint(self) -> dict[str, Any]:
        """The number of training examples, and a digest of each in an even sample."""
        sample = spread(self.train, SAMPLE)
        with ThreadPoolExecutor(8) as pool:
            digests = pool.map(lambda i: hashlib.sha256(bytes(sample[i].image)).hexdigest()[:8], range(len(sample)))
            return {"examples": len(self.train), "sample": " ".join(digests)}

    def check_unchanged(self, saved: dict[str, Any]) -> None:
        now = self.fingerprint()
        if now["examples"] != saved["examples"]:
            raise InputError(f"It has {now['examples']} images to train on, and had {saved['examples']}.")
        pairs = zip(now["sample"].split(), saved["sample"].split(), strict=True)
        if changed := [position for position, (new, old) in enumerate(pairs) if new != old]:
            raise InputError(f"{spread(self.train, SAMPLE).name(changed[0])} has other contents.")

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
                source = sources.with_holdout(source, bank, EVAL_HOLDOUT)
        split = sources.named_split(source, wanted, "eval.split") if wanted else sources.held_out_split(source, bank)
        if split == bank:
            raise InputError(f"eval.split is {split}, which is the training split. Name a held-out one.")
        labelled = split and all(sources.has_labels(source.splits[name]) for name in (split, bank))
        if wanted and not labelled:
            raise InputError(f"eval.split is {split}, but it or the split {bank} has no labels to score with.")
        monitor = self.settings.monitor
        probe = Probe(_capped(source.splits[split or bank], monitor.query_size), split or bank)
        return dataclasses.replace(probe, bank=_capped(source.splits[bank], monitor.bank_size)) if labelled else probe


def with_statistics(settings: Settings, channels: int) -> Settings:
    """The settings for images with this many channels."""
    chosen: dict[str, Any] = {"data.channels": channels}
    for key, given, usual in (("data.mean", settings.data.mean, _MEAN), ("data.std", settings.data.std, _STD)):
        if given and len(given) not in (1, channels):
            raise InputError(f"{key} has {len(given)} values, but data.channels is {channels}.")
        chosen[key] = given or usual[channels]
    return settings.replace(chosen)


def _capped(examples: Examples, most: int) -> Examples:
    """A random sample that is the same in every run."""
    return Subset(examples, np.sort(epoch_order(0, 1, len(examples))[:most]))


def _channels(examples: Examples) -> int:
    sample = spread(examples, SAMPLE)
    return 1 if all(read_image(sample, position, None)[0].mode == "L" for position in range(len(sample))) else 3
