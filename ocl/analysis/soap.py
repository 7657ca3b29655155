"""`ocl analyze soap`: finds the components that follow position, and measures the effect of removing them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from ocl.analysis import bootstrap, positional
from ocl.analysis.encoder import AnalyzedEncoder
from ocl.analysis.positional import Components, Matrix, SignCounts, Tokens, projection
from ocl.analysis.sample import Sample
from ocl.encoders.load import Batch, Crops
from ocl.encoders.soap import as_file
from ocl.errors import InputError
from ocl.evaluation.config import EvalConfig
from ocl.evaluation.inference import concatenate
from ocl.evaluation.knn import knn_predict
from ocl.evaluation.segment import check_masks, iou, segment
from ocl.model.config import ViTConfig
from ocl.report.measures import Estimate, Result
from ocl.runs.console import with_progress

DIRECTIONS = ("positional", "random")
_REMOVED = (1, 2, 4, 8, 16, 32)
_MAPPED = 6  # The number of components that the page shows as maps.
_BANK = 2**16  # The training patches for segmentation. They are searched again for each projection.

# What each image adds to a score under each projection, and the function that turns the sums into that score.
Effect = tuple[Float[np.ndarray, "images projections ..."], Callable[[np.ndarray], np.ndarray]]


def check_removed(config: ViTConfig, removed: int | None) -> None:
    """Raises `InputError` if `--remove` would leave no component."""
    if removed is not None and removed >= config.width:
        raise InputError(f"--remove must be below the encoder's width ({config.width}), but is {removed}.")


def measure(
    encoder: AnalyzedEncoder, sample: Sample, removed: int | None, ignored_labels: tuple[int, ...]
) -> list[Result]:
    """Fits the projection on the training images, and measures its effect on the held-out images."""
    width, grid, result = encoder.width, encoder.config.grid, encoder.result()
    if sample.has_masks:
        check_masks(sample.train, sample.examples)
    bank: list[tuple[np.ndarray, np.ndarray]] = []
    components = positional.principal_components(_training_tokens(encoder, sample, "components", bank))
    real = SignCounts(components, _training_tokens(encoder, sample, "real images", []))
    synthetic = SignCounts(components, _synthetic_tokens(encoder, sample, real.images))
    scores, count = positional.scores_of(real, synthetic)
    removed = min(int(count.value), width - 1) if removed is None else removed
    top = np.argsort(-scores.value, kind="stable")[:_MAPPED]
    result.add("top_score", Estimate(scores.value[top[0]], scores.low[top[0]], scores.high[top[0]], real.images))
    result.add("positional_components", count)
    result.add("score", scores, component=range(1, width + 1))
    result.facts = {"scores": scores.value.tolist(), "removed": removed, **sample.training_facts()}
    result.facts["held_out"] = sample.split != sample.train_split
    result.facts["explained_variance"] = (components.variances / (components.variances.sum() or 1)).tolist()
    result.projection = as_file(projection(components.vectors, scores.value, removed), encoder.model)

    counts = sorted({removed, *(count for count in _REMOVED if count <= width // 2)} - {0})
    random = np.linalg.qr(np.random.default_rng(sample.wanted.seed).standard_normal((width, width)))[0]
    matrices = [np.eye(width, dtype=np.float32)]
    matrices += [projection(basis, scores.value, count) for basis in (components.vectors, random) for count in counts]
    effects = _effects(encoder, sample, components, matrices, concatenate(bank))
    if sample.has_masks:
        config = EvalConfig(sample.wanted.data, ("segment",), ignored_labels=ignored_labels)
        splits = {sample.train_split: sample.train, sample.split: sample.examples}
        found = segment(encoder, splits, config, matrices, _BANK, is_sample=True)
        encoder.on_corrupt(found.skipped)
        effects["miou"] = found.counts, lambda sums: np.nanmean(iou(sums), axis=-1)
        result.facts |= {"bank_patches": found.bank_patches, "unscored_classes": found.unseen}
    for name, effect in effects.items():
        _add_effect(result, name, effect, counts)

    shown = encoder.shown(sample.examples).images
    example = components.of(encoder.embed(shown[:1], "none"))[0]
    maps = {"real": real.shares(), "synthetic": synthetic.shares(), "example": example}
    result.pictures = {name: values[:, top].T.reshape(-1, grid, grid) for name, values in maps.items()}
    noise = encoder.viewable(_synthetic_images(encoder, sample, range(len(shown))))
    result.pictures |= {"components": top + 1, "images": encoder.viewable(shown), "noise": noise}
    return [result]


def _training_tokens(encoder: AnalyzedEncoder, sample: Sample, description: str, bank: list) -> Iterator[Tokens]:
    """Yields the training images' patch tokens. Each batch's mean patches and labels are appended to `bank`."""
    for batch in encoder.batches(sample.train, description):
        yield (tokens := encoder.embed(batch.images, "none"))
        bank.append((tokens.mean(axis=1), batch.labels))


def _synthetic_tokens(encoder: AnalyzedEncoder, sample: Sample, count: int) -> Iterator[Tokens]:
    batches = [range(count)[start : start + encoder.batch_size] for start in range(0, count, encoder.batch_size)]
    for numbers in with_progress(batches, count, f"{encoder.label}: synthetic images", len):
        yield encoder.embed(_synthetic_images(encoder, sample, numbers), "none")


def _synthetic_images(encoder: AnalyzedEncoder, sample: Sample, numbers: range) -> Crops:
    generators = (np.random.default_rng([sample.wanted.seed, number]) for number in numbers)
    fields = np.stack([positional.synthetic_image(encoder.image_size, encoder.channels, rng) for rng in generators])
    return (encoder.model.pixels.mean + fields * encoder.model.pixels.std).astype(np.float32)


def _effects(
    encoder: AnalyzedEncoder, sample: Sample, components: Components, matrices: Sequence[Matrix], bank: tuple
) -> dict[str, Effect]:
    """Measures the share of variance that position explains and, with labels, the kNN accuracy against the `bank`."""
    centres = [centre.astype(np.float32) for centre in (components.by_position, components.mean)]

    def squares_and_means(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        tokens = encoder.embed(batch.images, "none")
        offsets = np.stack([tokens - centre for centre in centres], axis=1).reshape(-1, tokens.shape[2])
        squares = [((offsets @ matrix.T) ** 2).reshape(len(tokens), 2, -1).sum(axis=2) for matrix in matrices]
        return np.stack(squares, axis=1), tokens.mean(axis=1)

    (squares, means), labels = encoder.collect(squares_and_means, sample.examples, "projections")
    effects: dict[str, Effect] = {"position_share": (squares, lambda sums: 100 * (1 - sums[..., 0] / sums[..., 1]))}
    if sample.classes:
        right = np.stack([knn_predict(bank[0] @ each.T, bank[1], means @ each.T) == labels for each in matrices], 1)
        effects["knn_top1"] = np.dstack([right, np.ones_like(right)]), lambda sums: 100 * sums[..., 0] / sums[..., 1]
    return effects


def _add_effect(result: Result, name: str, effect: Effect, counts: Sequence[int]) -> None:
    """Adds the score under the first projection, which removes nothing, and the change under each other projection."""
    values, score = effect

    def changes(sums: np.ndarray) -> np.ndarray:
        scores = score(sums)
        return (scores[:, 1:] - scores[:, :1]).reshape(len(sums), len(DIRECTIONS), -1)

    result.facts.setdefault("examples", len(values))
    result.add(name, bootstrap.of_sums(values[:, 0], score))
    result.add(f"{name}_change", bootstrap.of_sums(values, changes), directions=DIRECTIONS, removed=counts)
