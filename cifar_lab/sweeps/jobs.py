"""One job of a sweep: its directory, which follows from its config, and its running."""

import hashlib
import json
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.build import check_targets
from cifar_lab.config.compose import ConfigLoader
from cifar_lab.config.inheritance import name_of
from cifar_lab.config.saved import write_settings
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import saved_settings, with_setting
from cifar_lab.errors import CifarLabError
from cifar_lab.parallel.signals import StopRequest
from cifar_lab.runs import Run
from cifar_lab.runs.directory import FORMAT_VERSION, SUMMARY_FILE, write_summary

_LONGEST_NAME = 100


@dataclass(frozen=True)
class SweepJob:
    swept: Mapping[str, str]
    config: Config
    directory: Path
    notices: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.swept.items()) or "the one job"

    @property
    def status(self) -> str:
        try:
            return Run(self.directory).status
        except CifarLabError:
            return "damaged" if (self.directory / SUMMARY_FILE).exists() else "not started"


def config_hash(config: Config) -> str:
    """Defaults are left out, so that a setting which a later release adds changes no hash."""
    settings = saved_settings(config, with_defaults=False)
    settings.pop("name", None)
    settings.get("data", {}).pop("download", None)  # nor does a new mirror
    if not settings.get("trainer", True):  # it held only what is not saved
        del settings["trainer"]
    # Pydantic takes a limit of 1 for the default of 1.0.
    limits = {k: v for k, v in config.trainer if k.startswith("limit_") and type(v) is int}
    order = [list(transforms)] if len(transforms := config.data.augment.transforms) > 1 else []
    text = json.dumps([settings, limits, *order], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def known_hashes(config: Config) -> Iterator[str]:
    """Its own, and those of the first release, which left another model's name on a user's."""
    yield config_hash(config)
    if config.model.name == name_of(config.model.target):
        for name in ("custom", *ConfigLoader().choices_of("model")):
            yield config_hash(with_setting(config, "model.name", name))


def make_job(
    loader: ConfigLoader, fixed: Sequence[str], swept: Mapping[str, str], sweep_dir: Path
) -> SweepJob:
    composed = loader.compose([*fixed, *(f"{key}={value}" for key, value in swept.items())])
    config = composed.config
    check_targets(config, imported_by="A sweep's jobs")
    if config.resume not in (None, "auto"):
        raise CifarLabError("A sweep takes no resume=. Repeat it with its hydra.sweep.dir instead.")
    digest = config_hash(config)
    # A wider grid may name the same job differently, so the hash alone finds it.
    directory = next(
        (d for known in known_hashes(config) for d in sweep_dir.glob(f"*{known}")), None
    )
    if directory is None:
        parts = [
            f"{key.removesuffix('._target_').split('.')[-1]}-{value}"
            for key, value in swept.items()
        ]
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", "_".join(parts))[:_LONGEST_NAME].strip("-.")
        directory = sweep_dir / (f"{name}_{digest}" if name else digest)
    return SweepJob(swept, with_setting(config, "resume", "auto"), directory, composed.notices)


def keeps_nothing(config: Config) -> bool:
    return bool(config.dry_run or config.trainer.fast_dev_run)


def run_job(stop: StopRequest, job: SweepJob, quiet: bool = False) -> None:
    from cifar_lab.training import run

    with console.muted(quiet):
        run(job.config, job.directory, stop=stop, notices=job.notices)


def record_failure(job: SweepJob, error: BaseException) -> None:
    """Leave word of a job that failed before it could, or without being able to, do so itself."""
    expected = isinstance(error, CifarLabError)
    text = str(error) if expected else "".join(traceback.format_exception(error))
    console.complain(f"{job.title}: {text}")
    if keeps_nothing(job.config) or job.status in ("running", "finished", "damaged"):
        return
    with suppress(CifarLabError):
        if job.status == "not started":
            write_settings(job.directory, job.config)
            summary = {"format_version": FORMAT_VERSION, "steps": 0}
        else:
            summary = Run(job.directory).summary
        write_summary(job.directory, summary | {"status": "failed", "error": str(error)})
