"""A try of each of the user's parts on a few images, before a run has a directory."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cifar_lab.config.schema.fields import Component
from cifar_lab.config.targets import explaining
from cifar_lab.data.batch import Batch
from cifar_lab.data.example_log import asking_for_logits, lack_of_logits
from cifar_lab.data.randomness import keeping_random_states
from cifar_lab.errors import CifarLabError
from cifar_lab.models.losses import check_splittable
from cifar_lab.models.outputs import logits_of
from cifar_lab.parallel.ranks import RankGroup
from cifar_lab.parallel.strategies.hogwild import check_shareable
from cifar_lab.runs.scoring import score
from cifar_lab.training.callbacks.configured import build_callbacks
from cifar_lab.training.module import building, optimization
from cifar_lab.training.module.classifier import Classifier
from cifar_lab.training.planning.prepare import PreparedRun

_IMAGES = 4
_OWN_OPTIMIZER = (
    "The module has its own configure_optimizers. Unless that calls super(), the optimizer and the "
    "schedule above are not used, and their settings have no effect."
)


def try_users_parts(prepared: PreparedRun, network: nn.Module) -> tuple[str, ...]:
    """Return notices. The network is a spare one, and is changed."""
    plan = prepared.plan
    with keeping_random_states(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the run itself gives those that matter
        data = prepared.data_module()
        model = building.for_trying(Classifier, data, kernels=False, network=network)
        build_callbacks(plan.config, data.num_classes)
        batch = data.first_batch(min(_IMAGES, plan.micro_batch))
        is_split = plan.loss_batch < plan.config.data.batch_size
        with _CheckingLosses() if is_split else nullcontext():
            if model.overrides("compute_step"):
                logits = _try_step(prepared, model, batch)
            else:
                model.output = network(batch.images)
                _try_loss(prepared, model, logits := logits_of(model.output), batch)
        if is_split and logits is not None and not model.overrides("compute_loss"):
            _check_is_no_sum(model, logits, batch)
        has_own_optimizer = model.overrides("configure_optimizers")
        if plan.steps and not has_own_optimizer:
            _try_optimizer(prepared, model)
        if logits is not None:
            scored = (
                model.eval().class_logits if model.overrides("compute_step") else network.eval()
            )
            score(scored, [batch], model.metrics, RankGroup())
    return (_OWN_OPTIMIZER,) if has_own_optimizer else ()


def _try_step(prepared: PreparedRun, model: Classifier, batch: Batch) -> torch.Tensor | None:
    """Return its logits, if it has any and runs without a Trainer."""
    try:
        result = model.compute_step(batch)
    except CifarLabError:
        raise
    except Exception:
        return None  # as for compute_loss
    logits = model.check_step(result, batch)[1]
    if logits is None and asking_for_logits(prepared.plan):
        raise lack_of_logits(prepared.plan)
    return logits


def _try_loss(prepared: PreparedRun, model: Classifier, logits: torch.Tensor, batch: Batch) -> None:
    if isinstance(loss_config := prepared.config.loss, Component):
        mixed = batch.probabilities is not None
        targets = "class probabilities, as mixup and CutMix give" if mixed else "labels"
        what = f"loss._target_={loss_config.target} cannot take logits and {targets}"
        with explaining(what, "Choose a loss that is called as cross-entropy is."):
            loss = Classifier.compute_loss(model, logits, batch)
        if not model.overrides("compute_loss"):
            model.check_loss(loss)
            _check_gradient(loss)
    if model.overrides("compute_loss"):
        try:
            loss = model.compute_loss(logits, batch)
        except CifarLabError:
            raise
        except Exception:
            return  # it may need the Trainer or a hook; a true error comes again in the first step
        model.check_loss(loss)


class _CheckingLosses(TorchFunctionMode):
    """Sees torch's cross-entropy wherever the user's code calls it. A sum may yet be divided."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_loss = func in (functional.cross_entropy, functional.nll_loss)
        if is_loss and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            check_splittable(**kwargs)
        return func(*args, **kwargs or {})


def _check_is_no_sum(model: Classifier, logits: torch.Tensor, batch: Batch) -> None:
    doubled = Batch.of([torch.cat([part, part]) for part in batch])
    once = model.compute_loss(logits, batch)
    twice = model.compute_loss(torch.cat([logits, logits]), doubled)
    if once and torch.allclose(twice, 2 * once, rtol=0.1, atol=0):
        check_splittable(reduction="sum")


def _check_gradient(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise CifarLabError(
            "loss._target_ returned a loss with no gradient. Compute it from the logits with torch."
        )


def _try_update(optimizer: torch.optim.Optimizer, target: str) -> None:
    """With gradients of zero, which costs no pass through the network."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    calls = []

    def closure() -> torch.Tensor:
        calls.append(True)
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        return torch.zeros(())

    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    with explaining(f"optimizer._target_={target} cannot take a step", "Choose another."):
        optimizer.step(closure=closure)  # type: ignore[arg-type]
    if not calls:
        raise CifarLabError(
            f"The step of optimizer._target_={target} must call its `closure`, which computes "
            "the gradients. Begin it with: with torch.enable_grad(): loss = closure()"
        )


def _try_optimizer(prepared: PreparedRun, model: Classifier) -> None:
    plan = prepared.plan
    optimizer = optimization.make_optimizer(model.make_optimizer, model, "32-true", clips=False)
    scheduler = optimization.make_scheduler(
        model.make_scheduler, optimizer, plan.steps, plan.steps_per_epoch, model.monitor
    )
    if plan.hardware.workers > 1:
        check_shareable(optimizer)
    if isinstance(config := plan.config.optimizer, Component) and type(model) is Classifier:
        _try_update(optimizer, config.target)
    if (monitor := scheduler.monitor) is None:
        return
    if not plan.scored_val_images:
        raise CifarLabError(
            f"The scheduler follows {monitor}, so it needs validation images. "
            "Set data.val_size=5000, and leave trainer.limit_val_batches above 0."
        )
    known = [f"val/{name}" for name in ("loss", "accuracy", "calibration_error", *model.metrics)]
    known += [f"train/{part}{name}" for part in ("", "epoch_") for name in ("loss", "accuracy")]
    may_log_more = plan.config.trainer.callbacks or type(model) is not Classifier
    if monitor.startswith("test") or (monitor not in known and not may_log_more):
        raise CifarLabError(
            f"scheduler.monitor={monitor} is no figure of training or validation. "
            f"The choices are: {', '.join(known)}."
        )
