"""The LightningModule that trains and scores any network."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.optim import Optimizer
from torchmetrics.functional.classification import multiclass_stat_scores

from cifar_lab.data.augment import Examples
from cifar_lab.data.module import EvalBatch, ImageDataModule, TrainBatch
from cifar_lab.data.sampler import Share
from cifar_lab.models.views import augmented_logits
from cifar_lab.optim.build import apply_schedule, build_optimizer
from cifar_lab.parallel.dp import DataParallelStrategy
from cifar_lab.parallel.hogwild import HogwildStrategy
from cifar_lab.parallel.team import Team
from cifar_lab.training.job import Job
from cifar_lab.training.memory import activation_bytes


@dataclass(frozen=True)
class Score:
    logits: Tensor
    loss: float
    accuracy: float

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Score":
        # From the counts, since torchmetrics' own quotient is rounded to 32 bits.
        counts = multiclass_stat_scores(logits.argmax(1), labels, logits.shape[1], average="micro")
        loss = functional.cross_entropy(logits.double(), labels).item()
        return cls(logits, loss, int(counts[0]) / len(labels))


class Classifier(LightningModule):
    def __init__(self, network: nn.Module, job: Job, data: ImageDataModule, team: Team) -> None:
        super().__init__()
        self.job, self.data, self.team = job, data, team
        self.network = network
        averages = job.config.average.decay > 0
        self.average = copy.deepcopy(network).requires_grad_(False) if averages else None
        self.scores: dict[str, Score] = {}
        """By split, from the latest evaluation; `test_tta` is with test-time augmentation."""
        self.activation_bytes = 0
        self.overflowed: Tensor | None = None
        """Whether the fp16 scaler skipped the latest update. It stays on the device."""
        self._logits: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def configure_optimizers(self) -> Optimizer:
        trainer, precision = self.job.config.trainer, self.job.plan.hardware.precision
        # A fused optimizer unscales gradients too late for clipping; Lightning refuses bf16 too.
        clips_scaled = precision.endswith("mixed") and bool(trainer.gradient_clip_val)
        return build_optimizer(
            self.network,
            self.job.config.optimizer,
            self.job.plan.lr_scale,
            fused=trainer.fused_optimizer and not clips_scaled,
            muon_dtype=torch.bfloat16 if precision.startswith("bf16") else torch.float32,
        )

    def on_train_start(self) -> None:
        if isinstance(self.trainer.strategy, HogwildStrategy):
            self.trainer.strategy.share(self.trainer)
        precision = self.trainer.precision_plugin
        images = precision.convert_input(self.data.sample(self.job.plan.micro_batch))
        with precision.forward_context():
            self.activation_bytes = activation_bytes(self.network, images)
        if self.job.config.trainer.compile:
            self.network.compile()  # in place, so the weights keep their keys

    def training_step(self, batch: TrainBatch) -> dict[str, Tensor]:
        share, examples = batch
        if examples is None:
            return {"loss": torch.zeros((), requires_grad=True)}  # reaches no parameter
        apply_schedule(self.trainer.optimizers[0], self.job.schedule, share.step)
        self._seed_dropout(share)
        logits = self._spread(self.network)(examples.images)
        correct = logits.detach().argmax(1) == examples.labels
        return {"loss": self._loss(logits, examples), "accuracy": correct.float().mean()}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        gradients = [p.grad for p in self.network.parameters() if p.grad is not None]
        if self.job.plan.hardware.precision == "16-mixed" and gradients:
            self.overflowed = ~nn.utils.get_total_norm(gradients, float("inf")).isfinite()

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if any(parameter.grad is not None for parameter in self.network.parameters()):  # not idle
            self.clip_gradients(optimizer, *args, **kwargs)

    @torch.no_grad()
    def update_average(self, step: int) -> None:
        if self.average is None:
            return
        # The cap lets the average forget the random start quickly.
        decay = min(self.job.config.average.decay, (1 + step) / (10 + step))
        sources = self.network.state_dict().values()
        for kept, source in zip(self.average.state_dict().values(), sources, strict=True):
            kept.lerp_(source, 1 - decay) if kept.is_floating_point() else kept.copy_(source)

    def on_validation_start(self) -> None:
        self.team.wait()
        if self.job.plan.hardware.strategy == "ddp":  # score the statistics that get saved
            for buffer in self.buffers():
                distributed.broadcast(buffer, src=0)

    def validation_step(self, batch: EvalBatch) -> None:
        self._evaluate(batch, views="none")

    def test_step(self, batch: EvalBatch) -> None:
        self._evaluate(batch, self.job.config.evaluation.tta)

    def on_validation_epoch_end(self) -> None:
        self._score()
        if score := self.scores.get("val"):  # for callbacks such as EarlyStopping
            self.log_dict({"val/loss": score.loss, "val/accuracy": score.accuracy}, logger=False)

    def on_test_epoch_end(self) -> None:
        self._score()

    def _loss(self, logits: Tensor, examples: Examples) -> Tensor:
        smoothing = self.job.config.loss.label_smoothing
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if examples.partner_labels is None:
            return functional.cross_entropy(logits, examples.labels, label_smoothing=smoothing)
        own, partners = (
            functional.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
            for labels in (examples.labels, examples.partner_labels)
        )
        return own.lerp(partners, cast(Tensor, examples.partner_weights).to(own.dtype)).mean()

    def _seed_dropout(self, share: Share) -> None:
        """Masks that follow the micro-batch's place need no random state in a checkpoint."""
        place = f"{self.job.config.seed} {share.step} {share.start}"
        seed = int.from_bytes(hashlib.blake2b(place.encode(), digest_size=7).digest())
        torch.default_generator.manual_seed(seed)
        for offset, gpu in enumerate(self.job.plan.hardware.gpus):
            torch.cuda.default_generators[gpu].manual_seed(seed + offset)

    def _spread(self, network: nn.Module) -> Callable[[Tensor], Tensor]:
        strategy = self.trainer.strategy
        return strategy.spread(network) if isinstance(strategy, DataParallelStrategy) else network

    def _evaluate(self, batch: EvalBatch, views: str) -> None:
        if not len(batch.positions):
            return
        network = self._spread(self.network if self.average is None else self.average)
        logits = network(batch.images).float()
        self._logits[batch.split].append((batch.positions, logits))
        if views != "none":
            margin = self.job.config.evaluation.tta_margin
            logits = augmented_logits(network, batch.images, logits, views, margin).float()
            self._logits[f"{batch.split}_tta"].append((batch.positions, logits))

    def _score(self) -> None:
        """Put all ranks' logits in order, so that each image counts once on any number of ranks."""
        own = {
            name: [torch.cat(column).cpu().numpy() for column in zip(*pairs, strict=True)]
            for name, pairs in self._logits.items()
        }
        self._logits.clear()
        ranks = self.team.gather(own)
        self.scores = {}
        for name in ranks[0]:  # the first rank has a part of every batch
            columns = zip(*(rank[name] for rank in ranks if name in rank), strict=True)
            positions, logits = (torch.cat(list(map(torch.from_numpy, c))) for c in columns)
            labels = self.data.eval_labels[name.removesuffix("_tta")]
            self.scores[name] = Score.of(logits[positions.argsort()], labels)
