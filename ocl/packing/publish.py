"""Turning a draft's shards into a TFDS set, with ocl's manifest beside them."""

import array
import collections
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ocl import __version__
from ocl.data import packed
from ocl.data.examples import UNLABELLED, WHOLE
from ocl.packing.draft import VERSION, Draft
from ocl.packing.stream import Stream, distinct
from ocl.packing.writer import COLOUR, TILE
from ocl.runs.files import write_json

_NAME = "packed"  # in the shards' names. TFDS finds a set by its folder's.


def publish(draft: Draft, stream: Stream, identity: Mapping[str, Any]) -> None:
    """It may be interrupted at any point, and called again."""
    numbers = collections.defaultdict(list)
    for number, note in enumerate(draft.notes):
        if note.examples:
            numbers[note.split].append(number)
    splits: dict[str, Any] = {}
    listing: dict[str, Any] = {}
    for order, (split, tfds_name) in enumerate(_tfds_names(list(numbers)).items()):
        splits[split] = {"tfds_name": tfds_name, "shards": _placed(draft, numbers[split], tfds_name)}
        listing |= _listed(draft, numbers[split], order)
    highest = max((int(listing[f"labels.{order}"].max()) for order in range(len(splits))), default=UNLABELLED)
    classes = stream.classes(highest)
    damaged = [
        {"split": note.split, **file} for at, note in enumerate(draft.notes) for file in draft.contents(at).damaged
    ]
    np.savez_compressed(draft.set / packed.LISTING, **listing)
    kinds = sum((collections.Counter(note.kinds) for note in draft.notes), collections.Counter[str]())
    _write_tfds_metadata(draft.set, splits, classes, kinds)
    manifest = {"format_version": packed.FORMAT_VERSION, "ocl_version": __version__, **identity}
    manifest |= {"downsized": sum(note.downsized for note in draft.notes), "splits": splits, "classes": classes}
    write_json(draft.set / packed.MANIFEST, manifest | {"damaged": damaged})
    draft.publish()


def _tfds_names(splits: Sequence[str]) -> dict[str, str]:
    """TFDS reserves `all`, and takes few characters."""
    names: dict[str, str] = {}
    for split in splits:
        name = "train" if list(splits) == [WHOLE] else re.sub(r"\W", "_", split, flags=re.ASCII)
        while name == WHOLE or name in names.values():
            name += "_"
        names[split] = name
    return names


def _placed(draft: Draft, numbers: Sequence[int], tfds_name: str) -> list[dict[str, Any]]:
    shards = []
    for order, number in enumerate(numbers):
        name = f"{_NAME}-{tfds_name}.array_record-{order:05}-of-{len(numbers):05}"
        if draft.shard(number).exists():
            draft.shard(number).replace(draft.set / name)
        shards.append({"file": name, "examples": draft.notes[number].examples, "bytes": draft.notes[number].bytes})
    return shards


def _listed(draft: Draft, numbers: Sequence[int], order: int) -> dict[str, Any]:
    paths, labels = packed.Paths(), array.array("i")
    for contents in map(draft.contents, numbers):
        labels.extend(contents.labels)
        for path in contents.paths:
            paths.append(path)
    arrays = {"paths": np.frombuffer(paths.block, np.uint8), "path_ends": paths.ends, "labels": labels}
    return {f"{name}.{order}": np.asarray(values) for name, values in arrays.items()}


def _write_tfds_metadata(
    folder: Path, splits: Mapping[str, Any], classes: Sequence[str], kinds: collections.Counter[str]
) -> None:
    import tensorflow_datasets as tfds

    if 2 * kinds[TILE] > kinds.total():
        image = tfds.features.Tensor(shape=(), dtype=np.object_, doc="The bytes of a TIFF, PNG or .npy file.")
    else:
        image = tfds.features.Image(shape=(None, None, 3 if kinds[COLOUR] else 1))
    # TFDS keeps the names as stripped lines of text.
    names = distinct(name if name.isprintable() and name == name.strip() != "" else ascii(name) for name in classes)
    label = tfds.features.ClassLabel(names=names) if names else tfds.features.ClassLabel(num_classes=0)
    infos = [
        tfds.core.SplitInfo(
            name=split["tfds_name"],
            shard_lengths=[shard["examples"] for shard in split["shards"]],
            num_bytes=sum(shard["bytes"] for shard in split["shards"]),
        )
        for split in splits.values()
    ]
    tfds.folder_dataset.write_metadata(
        data_dir=folder,
        features={packed.IMAGE: image, packed.LABEL: label, packed.PATH: tfds.features.Text()},
        split_infos=infos,
        version=VERSION,
        check_data=False,  # which needs TensorFlow
        description="Images packed by `ocl data pack`.",
        supervised_keys=(packed.IMAGE, packed.LABEL) if classes else None,
        disable_shuffling=True,
    )
