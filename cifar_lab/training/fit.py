"""What each rank does: fit, test, and on the first rank write the results."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import nn

from cifar_lab.config.settings import flatten, is_recipe, saved_settings
from cifar_lab.data.module import ImageDataModule
from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.cluster import Seat
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.parallel.team import Team, join_team
from cifar_lab.runs import Run
from cifar_lab.runs.checkpoints import OWN_KEY, read_checkpoint
from cifar_lab.runs.directory import update_summary
from cifar_lab.runs.plots.training import save_curves
from cifar_lab.runs.predictions import Predictions, write_predictions
from cifar_lab.training.classifier import Classifier, Score
from cifar_lab.training.conductor import Conductor, finite_or_none
from cifar_lab.training.display import Display
from cifar_lab.training.extensions import close_logger, explaining_callback_errors
from cifar_lab.training.job import Job
from cifar_lab.training.ledger import Progress
from cifar_lab.training.memory import reset_peak_memory
from cifar_lab.training.trainer import build_trainer, device_of, without_library_chatter
from cifar_lab.training.tuning import tuned
from cifar_lab.kernels.modules import use_winograd

_IMAGES_FOR_INITIALIZING = 5000


def fit_and_test(
    job: Job, directory: Path, checkpoint: Path | None, seat: Seat, stop: StopRequest
) -> None:
    plan, trainer_config = job.plan, job.config.trainer
    with (
        join_team(seat, plan.hardware, trainer_config.ddp) as team,
        tuned(trainer_config, plan.hardware),
        without_library_chatter(),
        explaining_callback_errors(job.config),
        torch.random.fork_rng(devices=[]),
    ):
        started = time.perf_counter()
        rank_zero_only.rank = team.rank  # type: ignore[attr-defined]
        reset_peak_memory(plan.hardware.gpus)
        saved = read_checkpoint(checkpoint)[OWN_KEY]["progress"] if checkpoint else {}
        progress = Progress(**saved)
        _check_agreement(job, progress.steps, team)
        data = ImageDataModule(
            job.dataset, job.normalization, plan, device_of(plan, seat), team.rank, progress.steps
        )
        model = Classifier(_network(job, data, is_new=checkpoint is None), job, data, team)
        with Display(plan, progress.steps, progress.train_seconds, team.leads) as display:
            conductor = Conductor(model, directory, progress, display, stop, started)
            trainer = build_trainer(plan, directory, seat, team, [display, conductor])
            for logger in trainer.loggers:
                logger.log_hyperparams(flatten(saved_settings(job.config)))
            if progress.steps < plan.steps and not progress.stopped_early:
                trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
                checkpoint = None
            model.scores = {}
            if plan.scored_test_images:
                trainer.test(model, datamodule=data, ckpt_path=checkpoint, verbose=False)
        results = conductor.measure() | _test_results(model.scores)
        for logger in trainer.loggers:
            scores = {k: v for k, v in results.items() if k.startswith("test_") and v is not None}
            logger.log_metrics(scores, progress.steps)
            close_logger(logger)
    if team.leads:
        if model.scores:
            write_predictions(directory, _predictions(job, model.scores))
        save_curves(Run(directory))
        update_summary(directory, status="finished", **results)


def _network(job: Job, data: ImageDataModule, is_new: bool) -> nn.Module:
    network = job.new_network()
    initialize = getattr(network, "initialize_from_data", None)
    if is_new and job.config.init_from:
        job.load_initial_weights(network, job.config.init_from)
    elif is_new and initialize:
        initialize(data.sample(_IMAGES_FOR_INITIALIZING).cpu())
    if job.config.trainer.channels_last:
        network.to(memory_format=torch.channels_last)
    if job.plan.hardware.winograd:
        use_winograd(network)
    return network


def _check_agreement(job: Job, steps_done: int, team: Team) -> None:
    """Nodes read their own data and their own command line, and might differ in silence."""
    recipe = {k: v for k, v in flatten(saved_settings(job.config)).items() if is_recipe(k)}
    own = recipe | {
        "the data": job.dataset.fingerprint,
        "the precision": job.plan.hardware.precision,
        "the micro-batch": job.plan.micro_batch,
        "the step to resume from": steps_done,
    }
    first, *others = team.gather(own)
    for rank, other in enumerate(others, 1):
        if differing := [key for key in first if other.get(key) != first[key]]:
            raise CifarLabError(
                f"Ranks 0 and {rank} disagree about {', '.join(differing)}. Give every node the "
                "same command and data, and to resume, the same run directory."
            )


def _test_results(scores: dict[str, Score]) -> dict[str, Any]:
    if "test" not in scores:
        return {"test_images": 0}
    plain, augmented = scores["test"], scores.get("test_tta")
    return {
        "test_accuracy": plain.accuracy,
        "test_accuracy_tta": augmented.accuracy if augmented else None,
        "test_loss": finite_or_none(plain.loss),
        "test_images": len(plain.logits),
    }


def _predictions(job: Job, scores: dict[str, Score]) -> Predictions:
    dataset, count = job.dataset, len(scores["test"].logits)
    return Predictions(
        logits=scores["test"].logits.numpy(),
        labels=dataset.test.labels[:count],
        source_index=dataset.test_source_index[:count],
        classes=dataset.classes,
        logits_tta=scores["test_tta"].logits.numpy() if "test_tta" in scores else None,
    )
