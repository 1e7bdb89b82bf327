"""RUN/code: choosing between a run's copy of its code and files, and what the user has now."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from cifar_lab import console
from cifar_lab.config.loading.stages import source_path
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import with_setting
from cifar_lab.errors import CifarLabError
from cifar_lab.files import writing
from cifar_lab.runs.directory import CODE, SUMMARY_FILE
from cifar_lab.runs.identity import Identity, run_of, targets_of
from cifar_lab.runs.migration import UNKNOWN, reading_data_like
from cifar_lab.runs.user_code import READ_BY, SCRIPT, Code, module_of

_EARLIER = "until-step-"  # no module can have such a name


def for_new_run(config: Config) -> tuple[Config, Code]:
    """What a run starts from: the user's present code and files, or those of `code_from`."""
    targets = targets_of(config)
    if config.code_from is None:
        return config, Code.find(targets)
    is_network_alone = config.code_from == config.init_from
    if (run := run_of(source_path(config.code_from))) is None:
        if is_network_alone:  # a checkpoint without its run
            return config, Code.find(targets)
        raise CifarLabError(f"code_from={config.code_from} is not a run. Check the path.")
    earlier = Identity.of_run(run)
    config = earlier.with_copies(config, run, only="model" if is_network_alone else None)
    if not is_network_alone:
        config = _with_data_of(earlier, config)
    wanted = targets_of(config, ["model"] if is_network_alone else None)
    theirs = [target for target in wanted if target in targets_of(earlier.config)]
    if not config.trust_code:
        _refuse_other_code(earlier, run, theirs)
        return config, Code.find(targets)
    kept = as_trained(earlier.code, run, theirs)
    present = Code.find(target for target in targets if target not in theirs).digests
    for file, digest in kept.digests.items():
        if present.get(file, digest) != digest:
            raise CifarLabError(
                f"{file} has changed since {run}, and this run would need both versions. "
                "To use your present code for everything, add code_from=null."
            )
    return config, Code.find(targets, kept)


def for_resuming(config: Config, earlier: Identity, run: Path) -> tuple[Config, Code]:
    """The present code and files, so that a change shows; the run's copy of what is gone."""
    config, present = for_new_run(earlier.with_copies(config, run, if_changed=False))
    config = reading_data_like(earlier.config, config)
    targets = [*targets_of(config), *modules_of(earlier.code)]
    code = Code.find(targets, present)
    is_unchanged = all(code.digests.get(file, d) == d for file, d in earlier.code.items())
    if config.trust_code and is_unchanged and earlier.code.keys() - code.digests.keys():
        code = Code.find(targets, _kept(earlier.code, run))
    return config, code


def as_trained(digests: Mapping[str, str], place: Path, targets: Sequence[str]) -> Code:
    """The code that gave these targets their meaning in a run. The caller must trust that run.

    `place` is its directory or one of its checkpoints. Code that is unchanged is taken where it
    lies, since it may read files beside it.
    """
    if not (targets and digests) or UNKNOWN in digests.values():
        return Code()
    present, kept = Code.find(targets), Code.find(targets, _kept(digests, place))
    if changed := [file for file, d in kept.digests.items() if digests.get(file, d) != d]:
        copies = [s.path for s in kept.sources.values() if s.file in changed and s.is_copy]
        if len(copies) < len(changed):
            raise CifarLabError(
                f"{', '.join(changed)} has changed since {place} was trained, and there is no copy "
                f"of it. Restore it, or use the whole run directory with its {CODE}/."
            )
        console.notice(f"{copies[0]} was edited after the run, so the model may differ.")
    code = present if present.digests == kept.digests else kept
    _refuse_other_inputs(code, digests, place)
    return code


def modules_of(digests: Mapping[str, str]) -> list[str]:
    """A run may have imported more by name than its targets show, and have read files."""
    names = [f if READ_BY in f else module_of(f) for f, d in digests.items() if d != UNKNOWN]
    return [name for name in names if name != SCRIPT]


def keep(identity: Identity, code: Code, run: Path, steps_done: int) -> None:
    """Write RUN/code. What a resumed run used before is set aside, for its earlier checkpoints."""
    folder = run / CODE
    files = [source.file for source in code.sources.values()]
    before = Code.kept(folder, files)
    if steps_done and before.digests.items() - code.digests.items():
        earlier = folder / f"{_EARLIER}{steps_done}"
        with writing(folder):
            if not earlier.exists():
                shutil.copytree(folder, earlier, ignore=shutil.ignore_patterns(f"{_EARLIER}*"))
    code.keep(folder)
    identity.keep_files(run)


def _refuse_other_code(earlier: Identity, run: Path, targets: Sequence[str]) -> None:
    """Without trust, the user's present files must be the run's. Its copy is read, and not run."""
    present, kept = Code.find(targets), Code.find(targets, _kept(earlier.code, run))
    if files := sorted(dict(kept.digests.items() - present.digests.items())):
        raise CifarLabError(
            f"The code of {run} has changed or is not here: {', '.join(files)}. If you trust the "
            "run, add trust_code=true to use its own copy. To use your present code, add "
            "code_from=null."
        )
    _refuse_other_inputs(present, earlier.code, run)


def _refuse_other_inputs(code: Code, digests: Mapping[str, str], place: Path) -> None:
    if changed := sorted(dict(code.inputs_among(digests).items() - digests.items())):
        raise CifarLabError(
            f"{', '.join(changed)} has changed since {place} was trained. Restore it, as only "
            "files that a setting names are copied. To train with it as it is, add code_from=null."
        )


def _kept(digests: Mapping[str, str], place: Path) -> Code:
    """A callback's checkpoint lies deeper than ours, and any may be from before a change."""
    above = (place.absolute(), *place.absolute().parents[:4])
    run = next((folder for folder in above if (folder / SUMMARY_FILE).is_file()), None)
    folders = [run / CODE, *run.glob(f"{CODE}/{_EARLIER}*")] if run else []
    copies = (Code.kept(folder, digests) for folder in folders)
    return max(copies, key=lambda c: len(c.digests.items() & digests.items()), default=Code())


def _with_data_of(earlier: Identity, config: Config) -> Config:
    """A repeat splits its images as the run did, and can do without its data.root."""
    root = config.data.root
    is_gone = root is not None and root == earlier.config.data.root and not Path(root).exists()
    config = reading_data_like(earlier.config, config)
    return with_setting(config, "data.root", None) if is_gone else config
