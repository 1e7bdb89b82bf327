"""Every setting, with its type, range, default and meaning. docs/settings.md is made from this."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from cifar_lab.config.schema.data import DataConfig, OwnDataConfig
from cifar_lab.config.schema.fields import (
    ByTarget,
    Component,
    Count,
    CountOrZero,
    Fraction,
    Name,
    NonNegative,
    OwnChoice,
    Section,
    Spelled,
    StockChoice,
    Text,
)
from cifar_lab.config.schema.optim import (
    AverageConfig,
    LossConfig,
    OptimizerConfig,
    OwnOptimizerConfig,
    OwnSchedulerConfig,
    SchedulerConfig,
)
from cifar_lab.config.schema.trainer import TrainerConfig

Views = Literal["none", "mirror", "six", "adaptive"]
Figure = Annotated[str, StringConstraints(pattern=r"^(test_|val_|best_val_)|/|_(seconds?|bytes)$")]
SeedLimit = Annotated[int, Field(ge=3, le=100)]
CLASSIFIER = "cifar_lab.Classifier"


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class ModelConfig(Component):
    """Further keys, such as `depth`, are the arguments of the network's constructor."""

    name: str = "custom"
    """The name shown in plans and reports."""
    target: str = Field(default="", alias="_target_")
    """Import path of the class or function that builds the network."""
    gradient_checkpointing: bool = False
    """Recompute each block in the backward pass. Unless set, it comes on when memory is short."""
    norm_batch: Count | None = None
    """Images in each of BatchNorm's groups, on any hardware; null for the micro-batch."""
    freeze: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Parameters or layers that do not train, by name or pattern: `[whiten,blocks.0]`."""


class ModuleConfig(Component):
    target: str = Field(default=CLASSIFIER, alias="_target_")
    """The LightningModule: `Classifier`, or a subclass of your own."""


class EvaluationConfig(Section):
    batch_size: Count = 128
    """Images per evaluation batch, over all devices."""
    tta: Views = "none"
    """Test-time augmentation, reported beside the plain score."""
    tta_margin: Fraction = 0.5
    """`adaptive` gives six views to images whose two best probabilities are closer than this."""
    test_curve: bool = False
    """Also score the test set whenever validation is due, as `test_curve/*`. It selects nothing."""


class LoggerConfig(Section):
    name: Literal["csv", "tensorboard", "mlflow", "wandb"] = "csv"
    """A logger beside metrics.csv; choose it with `logger=`."""
    project: Text = "cifar_lab"
    """The MLflow experiment or the Weights & Biases project."""
    tracking_uri: Text | None = None
    """MLflow's store; null for `$MLFLOW_TRACKING_URI`, else mlflow.db in the run directory."""
    offline: bool = False
    """Keep Weights & Biases' records on this machine."""
    curves: bool = True
    """Draw curves.png at the end of the run, which takes about half a second."""


class SweepConfig(Section):
    jobs: Count = 1
    """Jobs of a sweep that run side by side, on shares of the cores and GPUs, or on one GPU."""
    reuse: bool = True
    """Copy a job's run from below outputs/ if it is already there. Turn this off for timing."""
    max_seeds: SeedLimit = 12
    """The most seeds that `seed=auto` gives an arm."""
    negligible: NonNegative = 0.0
    """A difference that `seed=auto` counts as none, as the summary has it: 0.002 is 0.2 points."""
    metric: Figure = "test_accuracy"
    """What `seed=auto` compares, such as val_accuracy, test_loss, total_seconds or train/loss."""


class SearchConfig(Section):
    space: dict[str, str] = {}
    """Ranges by setting: `interval(a, b)`, `tag(log, interval(a, b))`, `range(a, b)`, `a,b,c`."""
    trials: Count = 20
    """Trials in all, counting those of a study that is being continued. Arms get equal shares."""
    metric: Annotated[str, StringConstraints(pattern=r"^(best_)?val[_/].+$")] = "val_accuracy"
    """The validation figure to optimise: `best_val_accuracy`, or `val_NAME` for any `val/NAME`."""
    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """`auto` knows the built-in figures, and asks a torchmetrics metric."""
    seed: CountOrZero = 0
    """The seed of Optuna's sampler."""


class Config(Section):
    name: Annotated[Text, Spelled, Field(max_length=200)] | None = None
    """What reports call the run; null for the name of its experiment, if it has one."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the order of the images, augmentation and dropout; or `auto`."""
    resume: Text | None = None
    """A run directory to continue; or `auto`: continue `hydra.run.dir` if it holds a run."""
    resume_changed: bool = False
    """Continue a run although its code has changed. Its summary and reports then say so."""
    init_from: Text | None = None
    """The weights to start from: a run, `RUN@STEP`, a sweep, or a torch or safetensors file."""
    init_partial: bool = False
    """Let `init_from` load the tensors that fit, when others besides the head do not."""
    trust_code: bool = False
    """Let a saved run import the code that it names from outside cifar_lab, and its copy of it."""
    code_from: Text | None = None
    """The run whose copy of code and files is used. `--config-path` and `init_from` set it."""
    dry_run: bool = False
    """Print the plan with the expected time and memory, and train nothing."""
    metrics: dict[Name, Component] = {}
    """Metrics by a name of your choice, each with a `_target_`: `val/NAME` and `test_NAME`."""
    model: ModelConfig = ModelConfig()
    data: Annotated[StockChoice[DataConfig] | OwnChoice[OwnDataConfig], ByTarget] = DataConfig()
    optimizer: Annotated[StockChoice[OptimizerConfig] | OwnChoice[OwnOptimizerConfig], ByTarget] = (
        OptimizerConfig()
    )
    scheduler: Annotated[StockChoice[SchedulerConfig] | OwnChoice[OwnSchedulerConfig], ByTarget] = (
        SchedulerConfig()
    )
    loss: Annotated[StockChoice[LossConfig] | OwnChoice[Component], ByTarget] = LossConfig()
    module: ModuleConfig = ModuleConfig()
    average: AverageConfig = AverageConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    trainer: TrainerConfig = TrainerConfig()
    logger: LoggerConfig = LoggerConfig()
    sweep: SweepConfig = SweepConfig()
    search: SearchConfig = SearchConfig()
