"""Every setting, with its type, range, default and meaning. docs/settings.md is made from this."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from cifar_lab.config.fields import (
    BelowOne,
    ByTarget,
    Component,
    Count,
    CountOrZero,
    Duration,
    File,
    Fraction,
    Name,
    NonNegative,
    OwnChoice,
    Portion,
    Positive,
    Section,
    Spelled,
    StockChoice,
    Text,
)

Precision = Literal[
    "auto", "32", "32-true", "bf16", "bf16-mixed", "bf16-true", "16", "16-mixed", "16-true",
    "64", "64-true",
]  # fmt: skip
Views = Literal["none", "mirror", "six", "adaptive"]
CLASSIFIER = "cifar_lab.Classifier"
SIDE, MAX_SIDE = 32, 512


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
    """Images in each of BatchNorm's groups, whatever the split; null for the micro-batch."""
    freeze: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Parameters or layers that do not train, by name or pattern: `[whiten,blocks.0]`."""


class ModuleConfig(Component):
    target: str = Field(default=CLASSIFIER, alias="_target_")
    """The LightningModule: `Classifier`, or a subclass of your own."""


class AugmentConfig(Section):
    crop_padding: Annotated[int, Field(ge=0, le=MAX_SIDE // 2)] = 4
    """Pixels of padding before a random crop, up to half the image; 0 for no crop."""
    crop_fill: Literal["zeros", "reflect"] = "zeros"
    """What the padding holds."""
    flip: Literal["none", "random", "alternating"] = "random"
    """Horizontal flips; `alternating` mirrors each image in every other epoch."""
    cutout: Annotated[int, Field(ge=0, le=MAX_SIDE)] = 0
    """Side in pixels of a square that is set to the mean colour; 0 for none."""
    brightness: BelowOne = 0.0
    """Scale the brightness by a factor within 1 +/- this."""
    contrast: BelowOne = 0.0
    """Scale the contrast by a factor within 1 +/- this."""
    policy: Literal["none", "trivial", "rand"] = "none"
    """torchvision's TrivialAugmentWide or RandAugment."""
    mixup: NonNegative = 0.0
    """Alpha of mixup's Beta distribution; 0 for none."""
    cutmix: NonNegative = 0.0
    """Alpha of CutMix's Beta distribution; 0 for none. With both, each image gets one of them."""
    resolutions: Annotated[list[Annotated[int, Field(ge=8, le=MAX_SIDE)]], Field(min_length=1)] = [
        32
    ]
    """Sizes, for equal shares of the steps. If the largest is 32, they scale to `image_size`."""
    antialias: bool = False
    """Smooth the images as `resolutions` shrinks them."""
    transforms: dict[Name, Component] = {}
    """Transforms of one image by a name of your choice, each with a `_target_`, in this order."""


class HardExamplesConfig(Section):
    passes: Annotated[int, Field(ge=1, le=100)] = 1
    """Passes in an epoch, each over that share of the images, chosen by their loss; 1 for off."""
    after_epochs: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    """Epochs, whole or not, that take all images alike before the choosing starts."""
    hardest: Fraction = 0.67
    """The share of a pass that goes to the highest losses. The rest is drawn from the others."""


class DownloadConfig(Section):
    enabled: bool = True
    """Fetch the data when `data.root` holds no copy."""
    mirrors: list[Annotated[str, StringConstraints(pattern=r"^https?://\S+$")]] = []
    """http(s) addresses of the archive, tried in order."""
    file: Annotated[str, StringConstraints(pattern=r"^cifar[\w.-]*\.tar\.gz$")] = (
        "cifar-10-python.tar.gz"
    )
    """The name under which the archive is kept."""
    md5: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")] | None = None
    """The archive's checksum, 32 hexadecimal digits."""
    timeout_seconds: Positive = 8.0
    """How long a host may stay silent."""


class DataConfig(Section):
    name: Literal["cifar10", "cifar100", "folder", "shapes"] = "cifar10"
    """The data set; choose it with `data=`."""
    root: Text | None = None
    """A folder or archive; null for `$CIFAR_LAB_DATA`, else the user's cache folder."""
    batch_size: Count = 128
    """Images per optimizer step. Devices and accumulation split it."""
    image_size: Annotated[int, Field(ge=8, le=MAX_SIDE)] = SIDE
    """The side in pixels that images are brought to, from 8 to 512."""
    val_size: CountOrZero | None = None
    """Training images held out for validation; 0 for none, null for a tenth, up to 5,000."""
    normalize: bool = True
    """Subtract each channel's mean and divide by its deviation; otherwise pixels are 0 to 1."""
    mean: Annotated[list[Fraction], Field(min_length=3, max_length=3)] | None = None
    """Three channel means, from 0 to 1; null measures them on the training images."""
    std: Annotated[list[Positive], Field(min_length=3, max_length=3)] | None = None
    """Three channel deviations; null measures them on the training images."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share that becomes the test set, where the data has none."""
    skip_unreadable: bool = False
    """Leave out the image files that cannot be read, and name them."""
    subset: Portion | Count | File | None = None
    """The training images to use: a stratified fraction or count, or a file of indices."""
    labels: File | None = None
    """A file of labels that replace those of the training images."""
    label_noise: Fraction = 0.0
    """The share of training labels that are changed to another class at random."""
    imbalance: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    """Cut the classes to a long tail, with this ratio of the first to the last."""
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Cross-validate in this many stratified folds, in place of `val_size`."""
    fold: CountOrZero = 0
    """The fold to validate on, from 0."""
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the subset, the validation images, the folds, the long tail and the noise."""
    train_size: Annotated[int, Field(ge=10, le=900_000)] = 4000
    """Training images that `data=shapes` generates."""
    test_size: Annotated[int, Field(ge=1, le=100_000)] = 1000
    """Test images that `data=shapes` generates."""
    augment: AugmentConfig = AugmentConfig()
    hard_examples: HardExamplesConfig = HardExamplesConfig()
    download: DownloadConfig = DownloadConfig()

    @property
    def sides(self) -> list[int]:
        """The sizes of the training images. A recipe for 32 px is scaled to `image_size`."""
        sizes = self.augment.resolutions
        return [round(s * self.image_size / SIDE) for s in sizes] if max(sizes) == SIDE else sizes


class OwnDataConfig(DataConfig, Component):
    model_config = Component.model_config

    name: str  # type: ignore[assignment]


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
    model_config = Component.model_config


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


class EvaluationConfig(Section):
    batch_size: Count = 128
    """Images per evaluation batch, over all devices."""
    tta: Views = "none"
    """Test-time augmentation, reported beside the plain score."""
    tta_margin: Fraction = 0.5
    """`adaptive` gives six views to images whose two best probabilities are closer than this."""
    test_curve: bool = False
    """Also score the test set whenever validation is due, as `test_curve/*`. It selects nothing."""


class DdpConfig(Section):
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    """`auto` is NCCL on GPUs and gloo on CPUs."""
    timeout_seconds: Annotated[float, Field(ge=1, le=1e6)] = 1800.0
    """How long a rank waits for the others."""
    find_unused_parameters: bool = False
    """Allow parameters that take no part in the loss."""
    log_rank_losses: bool = False
    """Write each rank's own loss to train.log."""
    env: dict[
        Annotated[str, StringConstraints(pattern=r"^(NCCL|TORCH_NCCL|GLOO)_[A-Z0-9_]+$")],
        Annotated[str, Spelled],
    ] = {}
    """NCCL_, TORCH_NCCL_ and GLOO_ variables for the ranks: `trainer.ddp.env.NCCL_DEBUG=INFO`."""


class TrainerConfig(Section):
    max_epochs: Count | Literal[-1] | None = 5
    """Epochs to train; -1 or null for no limit. The run ends at the earlier of the two limits."""
    max_steps: Count | Literal[-1] | None = -1
    """Optimizer steps to train; -1 or null for no limit."""
    limit_train_batches: Count | Portion = 1.0
    """Optimizer steps per epoch: a count, or a fraction of all."""
    limit_val_batches: CountOrZero | Fraction = 1.0
    """Validation batches: a count, or a fraction of all."""
    limit_test_batches: CountOrZero | Fraction = 1.0
    """Test batches: a count, or a fraction of all."""
    overfit_batches: CountOrZero | Fraction = 0
    """Train on the same batches in every epoch, and validate on as many: a count, or a fraction."""
    fast_dev_run: bool | Count = False
    """Try this many steps, validation batches and test batches (`true` is 1), and keep nothing."""
    max_time: Duration | None = None
    """Save and stop after this long, as DD:HH:MM:SS or HH:MM:SS; the run can then be resumed."""
    gradient_clip_val: NonNegative | None = None
    """Clip the gradients of each step to this; null or 0 for no clipping."""
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    """Clip the total norm, or each element."""
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    """`auto` is a GPU where there is one that can carry the run: CUDA, or Apple's MPS."""
    devices: Count | Literal["auto", -1] | Annotated[list[CountOrZero], Field(min_length=1)] = 1
    """Per node: a count, `auto`, or a list of GPU indices. On a CPU a device is a process."""
    num_nodes: Count = 1
    """Machines, under torchrun or srun."""
    strategy: Literal["auto", "ddp", "dp", "cpu-multiprocess"] = "auto"
    """`auto` is ddp for more than one device."""
    launcher: Literal["auto", "local"] = "auto"
    """`local` starts the ranks here even inside torchrun or srun."""
    precision: Annotated[Precision, Spelled] = "auto"
    """`auto` is the fastest that the hardware does natively."""
    emulate_precision: bool = False
    """Keep the chosen precision even where the hardware lacks it. This can be very slow."""
    accumulate_grad_batches: Count = 1
    """Micro-batches per device per step."""
    sync_batchnorm: bool = False
    """Take BatchNorm's statistics over all ranks (ddp on GPUs)."""
    share_optimizer_state: bool = False
    """Let cpu-multiprocess workers share the optimizer's state as well as the weights."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads per process; null for `$OMP_NUM_THREADS`, else a share of the usable cores."""
    channels_last: bool = True
    """Store images and filters in the layout that convolution kernels prefer."""
    winograd: bool = True
    """Use cifar_lab's fp32 CPU kernels for convolutions and BatchNorm. They need a C compiler."""
    fused_optimizer: bool = True
    """Update all parameters in one kernel."""
    keep_memory: bool = True
    """Stop glibc from returning freed memory to the system during CPU training."""
    fit_memory: bool = True
    """Turn gradient checkpointing on when memory is short; false once you set that yourself."""
    tf32: bool = True
    """Allow TensorFloat-32 on GPUs."""
    benchmark: bool = True
    """Let cuDNN time its kernels and take the fastest."""
    deterministic: bool = False
    """Use only repeatable GPU kernels, which turns `benchmark` off. CPU runs repeat anyway."""
    compile: bool | Literal["auto"] = False
    """Compile the network with `torch.compile`; `auto` does so on GPUs, except under dp."""
    val_check_interval: Count | None = None
    """Validate every so many optimizer steps, in place of by epoch."""
    check_val_every_n_epoch: Count = 1
    """Validate every so many epochs. The last step is always validated."""
    log_every_n_steps: Count = 10
    """Steps between rows of metrics.csv."""
    checkpoint_every_seconds: NonNegative = 180.0
    """The time after which last.ckpt is also written within an epoch."""
    enable_progress_bar: bool = True
    """Show progress within epochs."""
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    """One of Lightning's profilers; its report lands in the run directory."""
    detect_anomaly: bool = False
    """Make autograd name the operation that produced a NaN."""
    callbacks: dict[str, dict[str, Any]] = {}
    """Lightning callbacks by a name of your choice, each with a `_target_` and its arguments."""
    ddp: DdpConfig = DdpConfig()


class LoggerConfig(Section):
    name: Literal["csv", "tensorboard", "mlflow", "wandb"] = "csv"
    """A logger beside metrics.csv; choose it with `logger=`."""
    project: Text = "cifar_lab"
    """The MLflow experiment or the Weights & Biases project."""
    tracking_uri: Text | None = None
    """MLflow's store; null for `$MLFLOW_TRACKING_URI`, else mlflow.db in the run directory."""
    offline: bool = False
    """Keep Weights & Biases' records on this machine."""


class SweepConfig(Section):
    jobs: Count = 1
    """Jobs of a sweep that run side by side, on shares of the cores and GPUs, or on one GPU."""


class SearchConfig(Section):
    space: dict[str, str] = {}
    """Ranges by setting: `interval(a, b)`, `tag(log, interval(a, b))`, `range(a, b)`, `a,b,c`."""
    trials: Count = 20
    """Trials in all, counting those of a study that is being continued."""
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
    """Decides the initial weights, the order of the images, their augmentation and dropout."""
    resume: Text | None = None
    """A run directory to continue; or `auto`: continue `hydra.run.dir` if it holds a run."""
    init_from: Text | None = None
    """A run directory, or a torch or safetensors file, whose weights start this new run."""
    init_partial: bool = False
    """Let `init_from` load the tensors that fit, when others besides the head do not."""
    trust_code: bool = False
    """Let a resumed run's config import the classes that it names from outside cifar_lab."""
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
