"""Plots that show a run's images. They read its data again, and never download it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cifar_lab.config.targets.trust import require_own_code
from cifar_lab.runs.plots.style import new_figure, short
from cifar_lab.runs.predictions import surest_mistakes
from cifar_lab.runs.run import Run

if TYPE_CHECKING:
    from cifar_lab.runs.analysis.audit import Audit

_COLUMNS = 8
_Picture = tuple[NDArray[np.uint8], str, str, float]
"""The pixels, their label, another class, and a figure for that."""


def mistakes(
    run: Run, count: int = 16, data_root: str | None = None, trust_code: bool = False
) -> Figure:
    """The wrong test predictions that the model was surest of."""
    surest = surest_mistakes(run.predictions, count)
    images = run.load_dataset(data_root, trust_code).test.images
    pictures = [(images[m.index], m.true, m.predicted, m.confidence) for m in surest]
    title = "The most confident mistakes" if surest else "No test image was mistaken"
    return _gallery(title, "{}\nas {}, {:.0%}", pictures)


def suspects(audit: "Audit", count: int = 16) -> Figure:
    """The images whose labels an audit doubts most."""
    first = audit.table[["given_label", "suggested_label", "score"]].head(count)
    pictures = list(zip(audit.data.images[audit.rows[:count]], *first.T.to_numpy(), strict=True))
    title = "Labels, and model-labelled suggestions" if pictures else "No label is suspect"
    return _gallery(title, "{}\n{}? {:.2f}", pictures)


def augmentation(
    run: Run, epochs: int = 3, data_root: str | None = None, trust_code: bool = False
) -> Figure:
    """Training images as stored, and under the run's augmentation. This imports torch."""
    from cifar_lab.data.augment.epoch import AugmentedEpoch, StoredImages
    from cifar_lab.data.augment.per_image import build_transforms
    from cifar_lab.data.normalization import Normalize, measure_normalization

    config = run.settings
    if not trust_code:
        remedy = "call plots.augmentation with trust_code=True"
        require_own_code(config.data.augment.model_dump(), run.path, remedy)
    dataset = run.load_dataset(data_root, trust_code)
    with run.own_code(trust_code, "data"):
        train, per_image = dataset.train, build_transforms(config.data.augment)
    statistics = measure_normalization(config.data, train.images)
    order = np.linspace(0, len(train) - 1, min(len(train), _COLUMNS), dtype=np.int64)
    data = config.data.model_copy(update={"batch_size": len(order)})
    stored, normalize = StoredImages.of(dataset, "train"), Normalize(statistics)
    rows = {"stored": train.images[order] / 255}
    for number in range(epochs):
        epoch = AugmentedEpoch(stored, normalize, data, per_image, order, config.seed, number)
        images = epoch.batch(0, len(order)).images.permute(0, 2, 3, 1).numpy()
        rows[f"draw {number + 1}"] = (images * statistics.std + statistics.mean).clip(0, 1)

    figure = new_figure(11, 0.5 + 1.35 * len(rows))
    grid = figure.subplots(len(rows), len(order), squeeze=False)
    for line, (name, pictures) in zip(grid, rows.items(), strict=True):
        for axes, picture in zip(line, pictures, strict=True):
            axes.imshow(picture)
            axes.set(xticks=[], yticks=[])
        line[0].set_ylabel(name)
    figure.suptitle("The augmentation")
    return figure


def _gallery(title: str, caption: str, pictures: Sequence[_Picture]) -> Figure:
    rows = math.ceil(len(pictures) / _COLUMNS)
    figure = new_figure(11, 0.5 + 1.7 * rows)
    for place, (pixels, label, other, number) in enumerate(pictures, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        axes.imshow(pixels)
        axes.set_title(caption.format(short(label, 16), short(other, 16), number), size=9)
        axes.set_axis_off()
    figure.suptitle(title)
    return figure
