"""kNN accuracy and RankMe of an encoder while it trains."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Float, Int

from ocl.config.settings import Settings
from ocl.data.dataset import Probe
from ocl.data.decode import read_image
from ocl.data.examples import UNLABELLED, Examples
from ocl.data.transforms import Pixels, centre_crop
from ocl.errors import DivergedError
from ocl.evaluate.collapse import COLLAPSED_RANK, rankme
from ocl.evaluate.knn import knn_predict
from ocl.model.backbone import Backbone, Images, Weights
from ocl.runs.clock import Clock
from ocl.runs.console import log
from ocl.train.mesh import BATCH, WHOLE, Devices

Labels = Int[np.ndarray, " images"]


class Monitor:
    """Every process calls it, and embeds its own share of the images. Only the first computes the scores."""

    def __init__(
        self, probe: Probe, settings: Settings, backbone: Backbone, devices: Devices, clock: Clock, scores: bool
    ) -> None:
        self._probe, self._data, self._devices, self._clock, self._scores = (
            probe,
            settings.data,
            devices,
            clock,
            scores,
        )
        self._batch_size = min(settings.train.batch_size, 256 * devices.count)
        self._decoded: dict[str, list[tuple[np.ndarray, Labels]]] = {}

        def embed(weights: Weights, images: Images, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
            return backbone.embed(weights, images), labels

        specs = (WHOLE, BATCH, BATCH)
        sharded = jax.shard_map(embed, mesh=devices.mesh, in_specs=specs, out_specs=BATCH, check_vma=False)
        shape, rows = backbone.shape, devices.by_row
        weights = {name: jax.ShapeDtypeStruct(size, np.float32) for name, size in backbone.weight_shapes.items()}
        images = jax.ShapeDtypeStruct((self._batch_size, shape.image_size, shape.image_size, shape.channels), np.uint8)
        jitted = jax.jit(sharded, in_shardings=(devices.everywhere, rows, rows), out_shardings=devices.everywhere)
        self._embed = jitted.lower(weights, images, jax.ShapeDtypeStruct((self._batch_size,), np.int32)).compile()

    def __call__(self, params: Weights, step: int) -> dict[str, float]:
        with self._clock.during("monitoring"):
            queries = self._features(params["encoder"], "queries", self._probe.queries)
            bank = self._features(params["encoder"], "bank", self._probe.bank) if self._probe.bank else None
            if not all(np.isfinite(part[0]).all() for part in (queries, bank) if part):
                raise DivergedError(f"The encoder's features are not finite at step {step}.")
            if not self._scores:
                return {}
            scores = {"rankme": rankme(queries[0])}
            if step > 0 and scores["rankme"] < COLLAPSED_RANK:
                log.warning(
                    "The encoder has collapsed at step %d: all images get nearly the same features (RankMe %.2f). "
                    "A lower train.base_learning_rate or a longer train.warmup_fraction may help.",
                    step,
                    scores["rankme"],
                )
            return ({"knn_top1": _knn_top1(bank, queries)} if bank else {}) | scores

    def _features(self, weights: Weights, name: str, examples: Examples) -> tuple[Float[np.ndarray, "n width"], Labels]:
        if name not in self._decoded:
            self._decoded[name] = self._decode(examples)
        features, labels = [], []
        with self._clock.waiting_for_peers():
            for batch in self._decoded[name]:
                embedded, gathered = jax.device_get(self._embed(weights, *map(self._devices.shard, batch)))
                features.append(embedded)
                labels.append(gathered)
                self._clock.tick()
        return np.concatenate(features)[: len(examples)], np.concatenate(labels)[: len(examples)]

    def _decode(self, examples: Examples) -> list[tuple[np.ndarray, Labels]]:
        """This host's rows of each batch, kept for the whole attempt. The last image pads the last batch."""

        def read(position: int) -> tuple[Pixels, int]:
            image, label = read_image(examples, min(position, len(examples) - 1), self._data.channels)
            self._clock.tick()
            return centre_crop(image, self._data.image_size, self._data.eval_crop_fraction), label

        rows, batches = self._devices.own_rows(self._batch_size), []
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(examples), self._batch_size):
                images, labels = zip(*pool.map(read, [start + row for row in rows]), strict=True)
                batches.append((np.stack(images), np.array(labels, np.int32)))
        return batches


def _knn_top1(bank: tuple[np.ndarray, Labels], queries: tuple[np.ndarray, Labels]) -> float:
    (known, labels), (asked, truth) = ([part[pair[1] != UNLABELLED] for part in pair] for pair in (bank, queries))
    return 100 * float(np.mean(knn_predict(known, labels, asked) == truth))
