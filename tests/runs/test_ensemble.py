from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from cifar_lab.errors import CifarLabError
from cifar_lab.runs import average_predictions
from cifar_lab.runs.analysis.comparison import compare
from cifar_lab.runs.analysis.table import load_runs
from cifar_lab.runs.predictions import write_predictions


@pytest.fixture
def members(original):
    real = original.predictions
    noise = np.random.RandomState(0).normal(0, 3, (3, 2, *real.logits.shape))
    logits = (4 * np.eye(10)[real.labels] + noise).astype(np.float32)
    return [replace(real, logits=plain, logits_tta=augmented) for plain, augmented in logits]


def test_probabilities_are_averaged(members):
    found = average_predictions(iter(members))
    for part in ("logits", "logits_tta"):
        expected = np.mean([softmax(getattr(member, part), 1) for member in members], 0)
        assert np.exp(getattr(found, part)) == pytest.approx(expected, rel=1e-4)
    assert (
        average_predictions(
            [members[0], replace(members[1], logits_tta=None), members[2]]
        ).logits_tta
        is None
    )
    sure = replace(members[0], logits=1000 * members[0].logits)
    assert average_predictions([sure, sure]).loss == pytest.approx(sure.loss)


def test_other_images_are_refused(members):
    first = members[0]
    for part in ("labels", "source_index", "classes"):
        with pytest.raises(CifarLabError, match="different images or classes"):
            average_predictions([first, replace(first, **{part: getattr(first, part)[::-1]})])
    with pytest.raises(CifarLabError, match="at least one"):
        average_predictions([])


def test_a_group_is_scored_by_its_seeds_together(copy, members, tmp_path):
    for seed, member in enumerate(members):
        write_predictions(path := copy({"seed": seed}), member)

    def score(metric="test_accuracy"):
        return compare(load_runs(tmp_path), metric).table["ensemble"][0]

    mean = np.mean([softmax(member.logits, 1) for member in members], 0)
    labels = members[0].labels
    assert score() == (mean.argmax(1) == labels).mean() > members[0].correct.mean()
    assert score("test_loss") == pytest.approx(-np.log(mean[range(len(labels)), labels]).mean())
    assert np.isnan(score("val_accuracy"))
    write_predictions(path, replace(member, logits=member.logits * np.nan))
    assert np.isnan(score())
    (path / "predictions.npz").unlink()
    assert np.isnan(score())
