import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

import ocl
from ocl.config.recipes import load_settings
from ocl.data.dataset import Dataset
from ocl.errors import InputError
from tests.support.commands import FINISHED, metrics
from tests.support.images import tile

pytestmark = pytest.mark.slow


def test_a_loaded_encoder_scores_what_the_monitor_logged(finished, tmp_path):
    copy = shutil.copytree(finished, tmp_path / "me@lab")
    probe = Dataset.open(load_settings("digits", FINISHED)).eval_splits(None)
    (bank, labels), (queries, truth) = (
        (np.array([part[i].image for i in range(len(part))]), part.labels()) for part in (probe.bank, probe.queries)
    )
    for name, step in ((copy, 20), (f"{copy}@10", 10)):
        encoder = ocl.load_encoder(name)
        peer = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp(-distance / 0.07))
        accuracy = peer.fit(encoder(bank), labels).score(encoder(queries), truth)
        assert (encoder.step, 100 * accuracy) == (step, pytest.approx(metrics(finished)[step]["knn_top1"]))


def test_an_encoder_takes_pictures_and_arrays_of_any_size(finished):
    encoder, pictures = ocl.load_encoder(finished), [tile("china", number) for number in range(3)]
    assert encoder(pictures).shape == (3, 16)
    assert (encoder(pictures) == encoder(np.array(pictures))).all()
    assert np.isfinite(encoder([Image.new("RGB", (1, 100_000))])).all()
    with pytest.raises(InputError, match="uint8"):
        encoder(np.array(pictures) / 255)
    with pytest.raises(InputError, match=r"pass \[image\]"):
        encoder(np.asarray(pictures[0]))
