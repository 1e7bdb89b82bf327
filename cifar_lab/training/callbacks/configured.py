"""The callbacks that `trainer.callbacks` adds."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from cifar_lab.config.schema import Config
from cifar_lab.config.targets import Target
from cifar_lab.config.targets.instantiate import build
from cifar_lab.errors import CifarLabError
from cifar_lab.training.callbacks.pruning import resumable

# Each of these would take over something that the plan or the run decides.
_REPLACED = {
    "StochasticWeightAveraging": "average.decay",
    "WeightAveraging": "average.decay",
    "GradientAccumulationScheduler": "trainer.accumulate_grad_batches",
    "BatchSizeFinder": "data.batch_size",
    "LearningRateFinder": "a search over optimizer.lr",
    "OnExceptionCheckpoint": "resume=RUN_DIR",  # a later run would start from its file
    "ProgressBar": "trainer.enable_progress_bar",
    "BasePredictionWriter": "python -m cifar_lab.predict",  # a run would never call it
    "SpikeDetection": "trainer.gradient_clip_val",  # it cannot load the state that it saves
}


def build_callbacks(config: Config, num_classes: int) -> list[Callback]:
    callbacks = []
    for name, node in config.trainer.callbacks.items():
        key = f"trainer.callbacks.{name}"
        kind = Target(str(node.get("_target_", "")), key).callee
        if not (isinstance(kind, type) and issubclass(kind, Callback)):
            raise CifarLabError(f"{key}._target_ must name a subclass of Lightning's Callback.")
        for ancestor in kind.__mro__:
            is_stock = ancestor.__module__.startswith("lightning.")
            if is_stock and (instead := _REPLACED.get(ancestor.__name__)):
                raise CifarLabError(
                    f"{key} cannot be Lightning's {ancestor.__name__}. Use {instead}."
                )
        if issubclass(kind, ModelPruning):
            node = node | {"_target_": resumable(kind)}
        callbacks.append(build(node, key, {"num_classes": num_classes}))
    return callbacks


@contextmanager
def explaining_refusals(config: Config) -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, RuntimeError) as error:
        refused = isinstance(error, MisconfigurationException) or "Early stopping" in str(error)
        if refused and config.trainer.callbacks:
            raise CifarLabError(f"Lightning refuses trainer.callbacks: {error}") from error
        raise
