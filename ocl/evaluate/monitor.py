"""Scores while a run trains: kNN accuracy and RankMe of an encoder, or the accuracy of a classifier."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

from ocl.config.settings import Settings
from ocl.data.dataset import Probe
from ocl.data.examples import Examples
from ocl.data.passes import LEFT_OUT, whole_images
from ocl.data.reading import Reader
from ocl.data.transforms import EvalCrop
from ocl.errors import DivergedError
from ocl.evaluate.collapse import COLLAPSED_RANK, rankme
from ocl.evaluate.knn import knn_predict
from ocl.evaluate.linear import linear_classifier
from ocl.model.backbone import Images, Weights
from ocl.runs.clock import Clock
from ocl.runs.console import log
from ocl.runs.damaged import SCORING, Note
from ocl.train.mesh import BATCH, WHOLE, Devices

Labels = Int[np.ndarray, " images"]


class SharedPass:
    """A function of whole images. Every process calls it, does its own share, and gets all the results."""

    def __init__(
        self,
        function: Callable[[Weights, Images], jax.Array],
        params: Weights,
        settings: Settings,
        devices: Devices,
        clock: Clock,
        note: Note,
    ) -> None:
        self.clock, self._devices, self._note = clock, devices, note
        self._reader, self._crop = Reader.of(settings.data), EvalCrop.of(settings.data)
        self._batch_size = min(settings.microbatches(devices.count)[1], 256) * devices.count
        self._decoded: dict[int, list[tuple[np.ndarray, Labels]]] = {}

        def with_labels(params: Weights, images: Images, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
            return function(params, images), labels

        specs, rows, pixels = (WHOLE, BATCH, BATCH), devices.by_row, self._reader.pixels
        sharded = jax.shard_map(with_labels, mesh=devices.mesh, in_specs=specs, out_specs=BATCH, check_vma=False)
        images = jax.ShapeDtypeStruct((self._batch_size, *[self._crop.size] * 2, pixels.channels), pixels.dtype)
        layout = devices.layout(params, settings.train.shard_weights)
        jitted = jax.jit(sharded, in_shardings=(layout, rows, rows), out_shardings=devices.everywhere)
        self._run = jitted.lower(params, images, jax.ShapeDtypeStruct((self._batch_size,), np.int32)).compile()

    def __call__(self, params: Weights, examples: Examples, again: bool = True) -> tuple[np.ndarray, Labels]:
        """The output and label of each usable example. Images that are needed `again` stay decoded."""
        if again and id(examples) not in self._decoded:
            self._decoded[id(examples)] = list(self._decode(examples))
        results = []
        for batch in self._decoded[id(examples)] if again else self._decode(examples):
            with self.clock.waiting_for_peers():
                results.append(jax.device_get(self._run(params, *map(self._devices.shard, batch))))
            self.clock.tick()
        outputs, labels = map(np.concatenate, zip(*results, strict=True))
        return outputs[labels != LEFT_OUT], labels[labels != LEFT_OUT]

    def _decode(self, examples: Examples) -> Iterator[tuple[np.ndarray, Labels]]:
        rows = self._devices.own_rows(self._batch_size)
        for batch in whole_images(examples, self._reader, self._crop, self._batch_size, rows):
            self._note(SCORING, batch.damaged)
            self.clock.tick()
            yield batch.images, batch.labels


@dataclass(frozen=True)
class EncoderMonitor:
    probe: Probe
    embed: SharedPass
    scores: bool  # only the first process computes them
    whole_at: int | None  # the step that is scored on the whole splits, with the linear probe too

    def __call__(self, params: Weights, step: int) -> dict[str, float]:
        probe, whole = self.probe, step == self.whole_at
        with self.embed.clock.during("monitoring"):
            asked, known = (probe.whole, probe.whole_bank) if whole else (probe.queries, probe.bank)
            queries = self.embed(params, asked, again=not whole)
            bank = self.embed(params, known, again=not whole) if known else None
            if not all(np.isfinite(part[0]).all() for part in (queries, bank) if part):
                raise DivergedError(f"The encoder's features are not finite at step {step}.")
            if not self.scores:
                return {}
            scores = {"rankme": rankme(queries[0])}
            if step > 0 and scores["rankme"] < COLLAPSED_RANK:
                log.warning(
                    "The encoder has collapsed at step %d: all images get nearly the same features (RankMe %.2f). "
                    "A lower train.base_learning_rate or a longer train.warmup_fraction may help.",
                    step,
                    scores["rankme"],
                )
            return (_accuracies(bank, queries, whole, self.embed.clock) if bank else {}) | scores


@dataclass(frozen=True)
class ClassifierMonitor:
    """Scores a sample of the held-out split on the way, and all of it at the last step."""

    probe: Probe
    predict: SharedPass
    last_step: int

    def __call__(self, params: Weights, step: int) -> dict[str, float]:
        last = step == self.last_step
        with self.predict.clock.during("monitoring"):
            predictions, labels = self.predict(params, self.probe.whole if last else self.probe.queries, not last)
        right = (predictions == labels)[labels >= 0]
        return {"top1": 100 * float(right.mean()), "examples": len(right)} if len(right) else {}


def _accuracies(
    bank: tuple[np.ndarray, Labels], queries: tuple[np.ndarray, Labels], linear: bool, clock: Clock
) -> dict[str, float]:
    (known, labels), (asked, truth) = ([part[pair[1] >= 0] for part in pair] for pair in (bank, queries))
    if not (len(labels) and len(truth)):
        return {}
    scores = {"knn_top1": 100 * float(np.mean(knn_predict(known, labels, asked) == truth))}
    if linear:
        right = linear_classifier(known, labels, clock.tick)(asked) == truth
        scores |= {"linear_top1": 100 * float(right.mean()), "examples": len(truth), "train_examples": len(labels)}
    return scores
