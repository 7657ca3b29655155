"""How much of each view lies on the object. It depends on the patches, and not on any weight."""

import numpy as np
from jaxtyping import Bool, Float, Int

from ocl.analysis import bootstrap
from ocl.analysis.subject import Subject
from ocl.data.objects import Objects
from ocl.data.reading import Damage, Reader, in_threads
from ocl.errors import InputError
from ocl.report.measures import Result

LOW = 0.2
_BINS = 10
_AXES: dict[str, dict[str, list]] = {
    "view_coverage": {"view": ["A", "B"]},
    "min_coverage_distribution": {"from": [at / _BINS for at in range(_BINS)]},
}

OnObject = Bool[np.ndarray, "images patches"]


def patches_on_object(
    subject: Subject, objects: Objects, positions: Int[np.ndarray, " batch"]
) -> tuple[OnObject, Bool[np.ndarray, " batch"]]:
    """Whose centres lie on the object, for those of the images that have one."""
    model, size = subject.model, subject.shape.patch_size
    found = list(in_threads(lambda at: objects.region(at, Reader(model.pixels), model.crop), positions.tolist()))
    subject.note([each for each in found if isinstance(each, Damage)])
    centres = [each[size // 2 :: size, size // 2 :: size] for each in found if isinstance(each, np.ndarray)]
    has_one = np.array([isinstance(each, np.ndarray) for each in found])
    return np.array(centres, bool).reshape(-1, subject.shape.grid**2), has_one


def coverage(on_object: OnObject, views: Int[np.ndarray, "images draws 2 length"]) -> dict[str, np.ndarray]:
    """Each image's means over its draws."""
    length = views.shape[3]
    counts = np.take_along_axis(on_object[:, None, None], views, axis=3).sum(axis=3)
    least = counts.min(axis=2)
    bins = np.minimum(least * _BINS // length, _BINS - 1)
    return {
        "object_share": on_object.mean(axis=1),
        "coverage_mean": counts.mean(axis=(1, 2)) / length,
        "min_coverage_mean": least.mean(axis=1) / length,
        "low_coverage_share": (least / length < LOW).mean(axis=1),
        "no_coverage_share": (least == 0).mean(axis=1),
        "view_coverage": counts.mean(axis=1) / length,
        "min_coverage_distribution": (bins[..., None] == np.arange(_BINS)).mean(axis=1),
    }


def add_coverage(result: Result, found: dict[str, Float[np.ndarray, "images ..."]]) -> None:
    shares = found["object_share"]
    if not len(shares):
        raise InputError("No image shows the object. Check --object-class against the masks or boxes.")
    for name, values in found.items():
        result.add(name, bootstrap.mean(values), None, **_AXES.get(name, {}))
    result.facts |= {"object_examples": len(shares), "examples_with_no_object_patch": int((shares == 0).sum())}
    result.facts["examples_all_object"] = int((shares == 1).sum())
