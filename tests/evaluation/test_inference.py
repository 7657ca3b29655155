"""The batched inference runner, and the encoder's passes over a split."""

import dataclasses

import jax
import numpy as np
import pytest

from ocl.data.decoding.pixels import PixelFormat
from ocl.data.sources import open_source
from ocl.data.transforms import EvalCrop
from ocl.distributed.mesh import Devices
from ocl.encoders.load import Encoder
from ocl.encoders.model import Model
from ocl.errors import OclError
from ocl.evaluation.inference import BatchedInference
from tests.support.models import pictures
from tests.support.numpy_ocl import MEAN, STD
from tests.support.planted import SHAPE, fresh_weights, save


def test_any_number_of_rows_runs_through_one_program():
    traced = []

    def function(weight, rows, numbers, shift):
        traced.append(len(rows))
        return {"sums": weight * rows.sum(axis=1) + shift, "numbers": numbers}

    runner = BatchedInference(function, Devices(jax.local_devices()), 8)
    for count in (1, 5, 8, 19):
        rows = np.arange(3.0 * count, dtype=np.float32).reshape(count, 3)
        found = runner.run(2.0, rows, np.arange(count), shift=count)
        np.testing.assert_equal(found, {"sums": 2 * rows.sum(axis=1) + count, "numbers": np.arange(count)})
    assert traced == [8]
    assert runner.run(2.0, rows[:3], np.arange(3), pad_to=4, shift=0)["sums"].tolist() == [6, 24, 42]
    assert traced == [8, 4]


def test_a_pass_skips_damaged_files_and_refuses_features_that_are_not_finite(tmp_path):
    save(tmp_path, images := pictures(11))
    for position in (1, 4, 5, 6, 7):  # The second batch has no readable image.
        (tmp_path / f"{position:03}.png").write_bytes(b"cut short")
    model = Model(SHAPE, PixelFormat("picture", tuple(MEAN), tuple(STD)), EvalCrop(16, 1.0), weights=fresh_weights())
    encoder, examples = Encoder(model, rows=1), open_source(str(tmp_path)).splits["all"]
    found = encoder.extract(examples, "cls", "Embedding")
    assert (found.positions.tolist(), len(found.skipped)) == ([0, 2, 3, 8, 9, 10], 5)
    np.testing.assert_allclose(found.values, encoder(images)[found.positions], atol=1e-5)

    broken = dataclasses.replace(model, weights=model.weights | {"norm.bias": np.full(24, np.nan, np.float32)})
    with pytest.raises(OclError, match="not finite"):
        Encoder(broken, rows=1).extract(examples, "cls", "Embedding")
