"""The settings under `trainer`."""

from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from cifar_lab.config.schema.fields import (
    Count,
    CountOrZero,
    Duration,
    Fraction,
    NonNegative,
    Portion,
    Section,
    Spelled,
)

Precision = Literal[
    "auto", "32", "32-true", "bf16", "bf16-mixed", "bf16-true", "16", "16-mixed", "16-true",
    "64", "64-true",
]  # fmt: skip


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
    max_steps: CountOrZero | Literal[-1] | None = -1
    """Optimizer steps to train; -1 or null for no limit, and 0 to score the starting weights."""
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
    """Store images and filters in the layout that convolution kernels prefer, except on MPS."""
    winograd: bool = True
    """Use cifar_lab's fp32 CPU kernels for convolutions and BatchNorm. They need a C compiler."""
    amx: bool = False
    """On a CPU with AMX, let the kernels multiply in bf16 while they train, which is faster."""
    fused_optimizer: bool = True
    """Update all parameters in one kernel."""
    keep_memory: bool = True
    """Stop glibc from returning freed memory to the system during CPU training."""
    fit_memory: bool = True
    """Turn gradient checkpointing on when memory is short, unless you have set that yourself."""
    tf32: bool = True
    """Allow TensorFloat-32 on GPUs."""
    benchmark: bool = True
    """Let cuDNN time its kernels and take the fastest."""
    deterministic: bool = False
    """Use only repeatable GPU kernels, which turns `benchmark` off. CPU runs repeat anyway."""
    compile: bool | Literal["auto"] = False
    """Train through `torch.compile`; `auto` does so on CUDA GPUs, or says why it cannot."""
    val_check_interval: Count | None = None
    """Validate every so many optimizer steps, in place of by epoch."""
    check_val_every_n_epoch: Count = 1
    """Validate every so many epochs. The last step is always validated."""
    log_every_n_steps: Count = 10
    """Steps between rows of metrics.csv."""
    checkpoint_every_seconds: NonNegative = 180.0
    """The time after which last.ckpt is also written within an epoch."""
    save_at_steps: list[CountOrZero] = []
    """Keep the weights after these optimizer steps, for `init_from=RUN@STEP`; 0 is the start."""
    enable_progress_bar: bool = True
    """Show progress within epochs."""
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    """One of Lightning's profilers; its report lands in the run directory."""
    detect_anomaly: bool = False
    """Make autograd name the operation that produced a NaN."""
    callbacks: dict[str, dict[str, Any]] = {}
    """Lightning callbacks by a name of your choice, each with a `_target_` and its arguments."""
    ddp: DdpConfig = DdpConfig()
