"""Which images an analysis takes."""

import collections

import numpy as np
import pytest

from ocl.analysis.sample import Wanted, choose
from ocl.data import sources
from ocl.data.examples import Source
from ocl.encoders.model import Model
from tests.support.images import write_files
from tests.support.planted import SHAPE

MODEL = Model(SHAPE, None, None)


def test_classes_are_equally_many_and_the_seed_picks_them():
    first, again, other = (
        choose(Wanted("digits", images=30, classes=3, seed=seed), MODEL, "classes") for seed in (0, 0, 1)
    )
    assert (first.split, first.train_split) == ("test", "train")
    assert collections.Counter(first.examples.labels()) == dict.fromkeys(first.classes, 10)
    assert collections.Counter(first.train.labels()) == dict.fromkeys(first.classes, 20)
    assert first.by_class.labels().tolist() == sorted(first.examples.labels()) != first.examples.labels().tolist()
    assert first.examples.positions.tolist() == again.examples.positions.tolist()
    assert first.classes != other.classes


@pytest.mark.parametrize(
    ("files", "needs", "split", "expected"),
    [
        (["{}.png"], "classes if any", None, ("all", 5, 0)),
        (["a/{}.png", "b/{}.png"], "classes if any", None, ("holdout", 2, 2)),
        (["a/{}.png", "b/{}.png"], "nothing", None, ("all", 10, 0)),
        (["{}/a.png"], "classes if any", None, ("all", 5, 0)),
        (["val/a/{}.png", "test/a/{}.png"], "nothing", "val", ("val", 5, 0)),
    ],
)
def test_only_what_learns_from_labels_needs_a_held_out_split(tmp_path, files, needs, split, expected):
    write_files(tmp_path, [name.format(number) for name in files for number in range(5)])
    sample = choose(Wanted(str(tmp_path), split), MODEL, needs)
    assert (sample.split, len(sample.examples), len(sample.classes)) == expected


def test_a_large_source_that_lists_no_labels_is_not_read_whole(monkeypatch):
    read = []

    class Records:
        def __len__(self):
            return 100_000

        def label(self, position):
            read.append(position)
            return position % 2

        def labels(self):
            return np.array([self.label(position) for position in range(len(self))])

    source = Source({"train": Records(), "val": Records()}, ["a", "b"], labels_are_listed=False)
    monkeypatch.setattr(sources, "open_source", lambda name: source)
    sample = choose(Wanted("digits", images=10), MODEL, "classes")
    assert [sample.by_class.label(position) for position in range(10)] == [0] * 5 + [1] * 5
    assert len(read) < 2500
