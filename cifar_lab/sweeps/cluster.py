"""Jobs through one of Hydra's launcher plugins, such as submitit."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from cifar_lab import console
from cifar_lab.config.compose import ConfigLoader
from cifar_lab.config.hydra_internals import launcher_context
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import CifarLabError, Interrupted
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.sweeps.jobs import SweepJob, record_failure, run_job
from cifar_lab.text import plural


def run_on_cluster(
    jobs: Sequence[SweepJob], loader: ConfigLoader, fixed: Sequence[str], sweep_dir: Path
) -> list[SweepJob]:
    """Return the jobs that did not finish."""
    quiet = ["hydra.output_subdir=null", "hydra/job_logging=none"]
    tree = loader.hydra_settings([*fixed, *quiet, f"hydra.sweep.dir={sweep_dir}"])
    tasks = tree.hydra.launcher.get("tasks_per_node", 1) * tree.hydra.launcher.get("nodes", 1)
    if tasks == 1:  # the job's one task starts its ranks
        configs = (with_setting(job.config, "trainer.launcher", "local") for job in jobs)
        pairs = zip(jobs, configs, strict=True)
        jobs = [replace(job, identity=replace(job.identity, config=c)) for job, c in pairs]
    console.say(f"Launching {plural(len(jobs), 'job')}; their output is in {sweep_dir}")
    with loader.hydra() as hydra:
        context = launcher_context(hydra, tree)
        task = partial(_task, jobs, tasks == 1)
        launcher = Plugins.instance().instantiate_launcher(context, task, tree)
        shared = list(tree.hydra.overrides.task)
        named = [[*shared, f"hydra.sweep.subdir='{job.directory.name}'"] for job in jobs]
        try:
            launcher.launch(named, initial_job_idx=0)
        except RuntimeError as error:  # no sbatch, a refused submission, a job past its time
            raise CifarLabError(
                f"The launcher failed: {error}\nCheck hydra.launcher's settings. "
                f"Repeating the command with hydra.sweep.dir={sweep_dir} continues the sweep."
            ) from error
    return [job for job in jobs if job.status != "finished"]


def _task(jobs: Sequence[SweepJob], is_alone: bool, _config: DictConfig) -> None:
    job = jobs[HydraConfig.get().job.num]
    try:
        with StopRequest(defers_handlers=True).listening(at_once=is_alone) as stop:
            run_job(stop, job)
    except Interrupted:
        pass  # it is saved, and its summary says so
    except Exception as error:
        record_failure(job, error)
