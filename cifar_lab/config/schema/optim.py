"""The settings under `optimizer`, `scheduler`, `loss` and `average`."""

from typing import Annotated, Literal

from pydantic import Field

from cifar_lab.config.schema.fields import (
    BelowOne,
    Component,
    Count,
    CountOrZero,
    Fraction,
    NonNegative,
    Portion,
    Positive,
    Section,
    Text,
)


class GroupConfig(Section):
    lr: Positive | None = None
    """This group's peak learning rate; null for `optimizer.lr`."""
    weight_decay: NonNegative | None = None
    """This group's decay; null for `optimizer.weight_decay`."""


class LearningRates(Section):
    """What applies to every optimizer, built-in or not."""

    name: str
    lr: Positive = 0.003
    """The peak learning rate."""
    scale_lr: bool = False
    """Multiply all learning rates by `data.batch_size / optimizer.reference_batch_size`."""
    reference_batch_size: Count = 128
    """The batch size at which `scale_lr` changes nothing."""
    weight_decay: NonNegative = 0.0
    """L2 penalty; decoupled for adamw and for muon's filters."""
    filters: GroupConfig = GroupConfig()
    matrices: GroupConfig = GroupConfig()
    biases: GroupConfig = GroupConfig()


class OwnOptimizerConfig(LearningRates, Component):
    """Composition fills in the class's own rates. Null leaves one to it, where it names none."""

    model_config = Component.model_config

    lr: Positive | None = 0.003  # type: ignore[assignment]
    weight_decay: NonNegative | None = 0.0  # type: ignore[assignment]


class OptimizerConfig(LearningRates):
    name: Literal["sgd", "adam", "adamw", "muon"] = "adam"
    """The optimizer; choose it with `optimizer=`."""
    momentum: BelowOne = 0.9
    """Momentum of sgd, and of muon's SGD on the parameters that are not filters."""
    nesterov: bool = False
    """Nesterov momentum, for the same."""
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The two decay rates of adam and adamw."""
    eps: Positive = 1e-8
    """The denominator's floor in adam and adamw."""
    muon_momentum: BelowOne = 0.6
    """Nesterov momentum of muon's filters."""
    muon_iterations: Annotated[int, Field(ge=1, le=20)] = 3
    """Newton-Schulz iterations that orthogonalise each of muon's updates."""


class OwnSchedulerConfig(Component):
    name: str
    monitor: Text | None = None
    """The validation column that the scheduler follows; `val/loss` for ReduceLROnPlateau."""


class SchedulerConfig(Section):
    name: Literal["onecycle", "multistep", "cosine", "linear", "constant"] = "onecycle"
    """The schedule; choose it with `scheduler=`."""
    warmup_epochs: NonNegative = 0.0
    """Epochs, whole or not, over which the learning rate rises in a line."""
    warmup_steps: CountOrZero | None = None
    """The warm-up in optimizer steps, in place of `warmup_epochs`."""
    milestones: list[Count | Annotated[float, Field(gt=0, lt=1)]] = [0.5, 0.8]
    """When multistep cuts: whole numbers are epochs, and fractions are shares of the run."""
    gamma: Portion = 0.1
    """The factor of each of multistep's cuts."""
    final_factor: Fraction = 0.0
    """The share of the peak learning rate at which cosine and linear end."""
    pct_start: Fraction = 0.3
    """The share of the run over which onecycle rises."""
    div_factor: Positive = 25.0
    """onecycle starts at the peak learning rate divided by this."""
    final_div_factor: Positive = 1e4
    """onecycle ends at its starting learning rate divided by this."""
    anneal_strategy: Literal["cos", "linear"] = "cos"
    """The shape of onecycle's two phases."""
    cycle_momentum: bool = False
    """Let onecycle move the momentum (Adam's first beta) from 0.95 to 0.85 and back."""


class LossConfig(Section):
    label_smoothing: BelowOne = 0.0
    """The share of each training target that is spread over all classes."""
    class_weights: Literal["balanced"] | list[NonNegative] | None = None
    """A weight for each class, or `balanced` for the inverse of their frequencies."""


class AverageConfig(Section):
    decay: BelowOne = 0.0
    """Per-step decay of a moving average of the weights, which is then scored; 0 for none."""
