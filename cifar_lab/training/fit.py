"""What each rank does: fit, test, and on the first rank write the results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_only

from cifar_lab.config.hardware.resolve import tuned
from cifar_lab.config.plan import Plan
from cifar_lab.data.normalization import Normalization
from cifar_lab.data.randomness import keeping_random_states
from cifar_lab.data.splits import data_record
from cifar_lab.errors import CifarLabError
from cifar_lab.imports import quick_imports
from cifar_lab.parallel.cluster import RankInfo
from cifar_lab.parallel.ranks import RankGroup, join_ranks
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run
from cifar_lab.runs.checkpoints import OWN_KEY, read_checkpoint
from cifar_lab.runs.directory import update_summary
from cifar_lab.runs.identity import targets_of
from cifar_lab.runs.metrics import MetricsFile, summary_entries
from cifar_lab.runs.predictions import write_predictions
from cifar_lab.training.callbacks.compiling import Compiling
from cifar_lab.training.callbacks.configured import build_callbacks, explaining_refusals
from cifar_lab.training.callbacks.costs import Costs
from cifar_lab.training.callbacks.display import Display
from cifar_lab.training.callbacks.logged_values import LoggedValues
from cifar_lab.training.callbacks.pruning import FollowMasks
from cifar_lab.training.callbacks.saving import Restoring, Saving
from cifar_lab.training.callbacks.step_boundary import StepBoundary, StepStart
from cifar_lab.training.callbacks.step_metrics import OptimizerWatch, StepMetrics
from cifar_lab.training.callbacks.validation import (
    FoldPredictions,
    RecordedExamples,
    TestCurve,
    ValidationSchedule,
)
from cifar_lab.training.data_module import ImageDataModule
from cifar_lab.training.loggers import open_logger
from cifar_lab.training.module import building
from cifar_lab.training.module.classifier import Classifier
from cifar_lab.training.module.reloading import loading_problem
from cifar_lab.training.planning.prepare import PreparedRun
from cifar_lab.training.planning.resume import ResumePoint
from cifar_lab.training.summary import Progress
from cifar_lab.training.trainer import build_trainer, without_library_chatter


def fit_and_test(
    prepared: PreparedRun,
    directory: Path,
    start: ResumePoint,
    rank_info: RankInfo,
    stop: StopRequest,
) -> None:
    plan, config, checkpoint = prepared.plan, prepared.config, start.checkpoint
    with _as_rank(plan, rank_info) as ranks, ExitStack() as stack:
        record = read_checkpoint(checkpoint)[OWN_KEY] if checkpoint else {}
        progress = Progress(**record.get("progress", {}))
        costs = Costs(plan, rank_info, ranks, progress)
        _check_ranks_agree(prepared, start, ranks)
        data = prepared.data_module(progress.steps)
        if record:  # it may have come with the first weights
            data.use_normalization(Normalization(**record["normalization"]))
        model = _model(prepared, data, start)
        building.accept_weights(model, record)

        logged = LoggedValues(ranks, progress.steps)
        metrics = StepMetrics(plan, model, logged, progress)
        saving = Saving(plan, model, directory, progress, logged)
        file = MetricsFile(directory, config.evaluation.test_curve)
        logger = stack.enter_context(open_logger(config, directory, logged.log_metrics))
        display = stack.enter_context(Display(plan, progress, ranks.is_first))
        writers = (file.append, logger.write, display.show_rows)
        has_curve = config.evaluation.test_curve and plan.scored_test_images
        may_prune = targets_of(config, ["model", "module", "trainer"])
        callbacks: list[Callback] = [
            *([FollowMasks(plan.hardware.workers > 1)] if may_prune else []),
            # Next, so that it logs, saves or stops before any other hook begins the next step.
            StepBoundary(plan, progress, stop, metrics, costs, saving, writers),
            # It restores in the hook in which StepBoundary saved, and at the same point.
            Restoring(plan, model, logged),
            saving,
            # It knows the step under way before anyone logs.
            logged,
            costs,
            # The figures are complete before the display, or an EarlyStopping, reads them.
            metrics,
            display,
            # The user's callbacks then meet the step's learning rate and its random numbers.
            StepStart(),
            *build_callbacks(config, data.num_classes),
            # These see what the user's callbacks have done to the rate and to the network.
            OptimizerWatch(plan, logged),
            *([TestCurve(data, logged, costs)] if has_curve else []),
            *([FoldPredictions(directory, data.classes)] if config.data.folds else []),
            *([RecordedExamples(directory, data)] if config.data.record_examples else []),
            *([Compiling(plan, stack)] if plan.hardware.compile else []),
            # Last, so that it is the plan that says when to validate.
            ValidationSchedule(plan),
        ]
        trainer = build_trainer(plan, directory, rank_info, ranks, callbacks, logger.logger)
        logged.attach(trainer, model)

        if ranks.is_first:
            file.rewind(progress.steps or -1)  # a run of no steps has a row for step 0
        trains = progress.steps < plan.steps and not progress.stopped_early
        if trains:
            trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
            progress.stopped_early |= progress.steps < plan.steps  # perhaps before any step
        elif not plan.steps:  # the starting weights are validated and saved as they are
            trainer.validate(model, datamodule=data, ckpt_path=checkpoint, verbose=False)
            rows = metrics.take_rows()
            if ranks.is_first:
                file.append(rows)
            if (accuracy := progress.validation.get("val_accuracy")) is not None:
                progress.best_val_accuracy, progress.best_step = accuracy, 0
            saving.save(trainer, is_best=accuracy is not None)
        model.predictions = {}
        if plan.scored_test_images:
            to_load = None if trains else checkpoint  # it was stopped after its last step
            trainer.test(model, datamodule=data, ckpt_path=to_load, verbose=False)
            metrics.settle()
        costs.measure()
        results: dict[str, Any] = summary_entries(metrics.test, "test")
        results["test_images"] = plan.scored_test_images if model.classifies else 0
        logger.send({k: v for k, v in results.items() if v is not None}, progress.steps)
        has_its_weights = trains or plan.scored_test_images or checkpoint is None
        if ranks.is_first and has_its_weights:
            results["loading_problem"] = loading_problem(model, directory, plan, rank_info)
    if ranks.is_first:
        if predictions := model.predictions.get("test"):
            write_predictions(directory, replace(predictions, classes=data.classes))
        if config.logger.curves:
            with quick_imports():  # late, so that the first step need not wait for pandas
                from cifar_lab.runs.plots.one_run import save_curves
            save_curves(Run(directory))
        figures = progress.for_summary(config.data.batch_size) | results
        if not plan.steps:  # zeros would enter a report as measurements
            figures |= dict.fromkeys(("train_seconds", "activation_bytes"))
        update_summary(directory, status="finished", **figures)


@contextmanager
def _as_rank(plan: Plan, rank_info: RankInfo) -> Iterator[RankGroup]:
    """Join the others, and afterwards leave the caller's process as it was."""
    hardware, trainer = plan.hardware, plan.config.trainer
    with (
        join_ranks(rank_info, hardware, trainer.ddp) as ranks,
        tuned(trainer, hardware),
        without_library_chatter(),
        explaining_refusals(plan.config),
        keeping_random_states(),
        hardware.accelerator.keeping_generators(hardware.own_gpus(rank_info.local_rank)),
    ):
        rank_zero_only.rank = ranks.rank  # type: ignore[attr-defined]
        yield ranks


def _model(prepared: PreparedRun, data: ImageDataModule, start: ResumePoint) -> Classifier:
    config = prepared.config
    first = None if start.checkpoint else prepared.starting_network
    network = building.initialized(first, config, data) if first else prepared.new_network()
    arguments = {"network": network, "channels_last": prepared.plan.hardware.channels_last}
    kernels = prepared.plan.hardware.winograd
    model: Classifier = building.assemble(
        Classifier, config, data.num_classes, kernels, arguments, first
    )
    building.balance_classes(model, config, data)
    model.provenance = building.provenance_of(config, data) | {"identity": start.identity.record()}
    return model


def _check_ranks_agree(prepared: PreparedRun, start: ResumePoint, ranks: RankGroup) -> None:
    """Nodes read their own code, data and command line, and might differ in silence."""
    identity = start.identity.with_data(data_record(prepared.dataset, prepared.selection))
    pace = {
        "the precision": prepared.plan.hardware.precision,
        "the micro-batch": prepared.plan.micro_batch,
        "the step to resume from": start.steps_done,
    }
    (first, first_pace), *others = ranks.gather((identity, pace))
    for rank, (other, other_pace) in enumerate(others, 1):
        changes = [change for change in other.changes_since(first) if change.part != "history"]
        differing = ["the data" if change.part == "data" else change.name for change in changes]
        if differing := differing + [key for key in pace if other_pace[key] != first_pace[key]]:
            raise CifarLabError(
                f"Ranks 0 and {rank} disagree about {', '.join(differing)}. Give every node the "
                "same command, code and data, and to resume, the same run directory."
            )
