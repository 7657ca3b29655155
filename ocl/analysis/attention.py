"""`ocl analyze attention`: how far each head looks, and where CLS's attention ends up."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ocl.analysis import bootstrap
from ocl.analysis.sample import Sample
from ocl.analysis.subject import Subject, joined
from ocl.model.backbone import Images, Weights
from ocl.report.measures import Result

Attention = Float[Array, "batch heads tokens tokens"]


def patch_distances(grid: int, patch_size: int) -> Float[np.ndarray, "patches patches"]:
    places = patch_size * np.stack(np.divmod(np.arange(grid * grid), grid), axis=1)
    return np.linalg.norm(places[:, None] - places, axis=2).astype(np.float32)


def distances(
    attention: Attention, apart: Float[np.ndarray, "patches patches"]
) -> dict[str, Float[Array, "batch heads"]]:
    """Means over the patches' queries, in pixels. CLS has no place, so its share is spread over the patches.

    `distance_unscaled` counts that share as no distance instead. `distance_if_shuffled` is what is to be expected
    if the tokens come in random order and are taken to be in place: only attention to itself then says anything.
    """
    among = attention[:, :, 1:, 1:]
    total, travelled = jnp.maximum(among.sum(axis=3), 1e-30), (among * apart).sum(axis=3)
    to_others = 1 - jnp.diagonal(among, axis1=2, axis2=3) / total
    return {
        "distance": (travelled / total).mean(axis=2),
        "distance_unscaled": travelled.mean(axis=2),
        "distance_if_shuffled": to_others.mean(axis=2) * float(apart.sum() / max(apart.size - len(apart), 1)),
        "cls_share": attention[:, :, 1:, 0].mean(axis=2),
    }


def rollout(layers: Sequence[Attention]) -> Float[Array, "batch patches"]:
    """CLS's row of the product of (the heads' mean + I) / 2, with the last layer on the left."""
    row = jnp.zeros((len(layers[0]), layers[0].shape[2])).at[:, 0].set(1)
    for attention in reversed(layers):
        row = (row + jnp.einsum("bq,bqk->bk", row, attention.mean(axis=1), precision="highest")) / 2
    return row[:, 1:]


def measure(subject: Subject, sample: Sample) -> list[Result]:
    shape, result = subject.shape, subject.result()
    apart = patch_distances(shape.grid, shape.patch_size)

    @subject.compiled
    def look(weights: Weights, images: Images) -> tuple[dict[str, Array], Array]:
        layers = [layer.attention for layer in subject.backbone.trace(weights, images)]
        found = [distances(attention, apart) for attention in layers]
        return {name: jnp.stack([each[name] for each in found], axis=1) for name in found[0]}, rollout(layers)

    found = joined([look(batch.images)[0] for batch in subject.batches(sample.examples, "attention")])
    layers, heads = range(1, shape.depth + 1), range(1, shape.heads + 1)
    result.add("mean_distance", bootstrap.mean(found["distance"].mean(axis=(1, 2))))
    result.add("layer_distance", bootstrap.mean(found["distance"].mean(axis=2)), layer=layers)
    for name, values in found.items():
        result.add(name, bootstrap.mean(values), layer=layers, head=heads)
    result.facts = {"examples": len(found["distance"]), "uniform_distance": float(apart.mean(dtype=float))}
    images = subject.shown(sample.examples).images
    result.pictures = {
        "images": subject.viewable(images),
        "rollout": look(images)[1].reshape(-1, shape.grid, shape.grid),
    }
    return [result]
