"""Measures how much of each view lies on the object. Coverage depends on the patches, and not on the weights."""

import numpy as np
from jaxtyping import Bool, Float, Int

from ocl.analysis.encoder import AnalyzedEncoder
from ocl.data.objects import Objects
from ocl.data.reading import Damage, Reader, in_threads
from ocl.errors import InputError

LOW = 0.2
BINS = 10

ObjectMask = Bool[np.ndarray, "images patches"]


def patches_on_object(
    encoder: AnalyzedEncoder, objects: Objects, positions: Int[np.ndarray, " batch"]
) -> tuple[ObjectMask, Bool[np.ndarray, " batch"]]:
    """Returns which patches have their centre on the object, and which images have an object at all.

    The first array has a row only for the images that have an object.
    """
    model, size = encoder.model, encoder.config.patch_size
    found = list(in_threads(lambda at: objects.region(at, Reader(model.pixels), model.crop), positions.tolist()))
    encoder.on_corrupt([each for each in found if isinstance(each, Damage)])
    centres = [each[size // 2 :: size, size // 2 :: size] for each in found if isinstance(each, np.ndarray)]
    has_object = np.array([isinstance(each, np.ndarray) for each in found])
    return np.array(centres, bool).reshape(-1, encoder.config.grid**2), has_object


def coverage(on_object: ObjectMask, views: Int[np.ndarray, "images draws 2 length"]) -> dict[str, np.ndarray]:
    """Returns each image's measures of coverage, averaged over its draws."""
    length = views.shape[3]
    counts = np.take_along_axis(on_object[:, None, None], views, axis=3).sum(axis=3)
    least = counts.min(axis=2)
    bins = np.minimum(least * BINS // length, BINS - 1)
    return {
        "coverage_mean": counts.mean(axis=(1, 2)) / length,
        "low_coverage_share": (least / length < LOW).mean(axis=1),
        "min_coverage_distribution": (bins[..., None] == np.arange(BINS)).mean(axis=1),
        "min_coverage_mean": least.mean(axis=1) / length,
        "no_coverage_share": (least == 0).mean(axis=1),
        "object_share": on_object.mean(axis=1),
        "view_coverage": counts.mean(axis=1) / length,
    }


def coverage_facts(shares: Float[np.ndarray, " images"]) -> dict[str, int]:
    """Counts the images that have an object, and those in which it covers no patch or every patch."""
    if not len(shares):
        raise InputError("No image shows the object. Check --object-class against the masks or boxes.")
    empty, full = int((shares == 0).sum()), int((shares == 1).sum())
    return {"object_examples": len(shares), "examples_with_no_object_patch": empty, "examples_all_object": full}
