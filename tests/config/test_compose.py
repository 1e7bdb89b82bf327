import re
import shlex
from itertools import zip_longest
from pathlib import Path

import pytest
from torchvision.datasets import CIFAR10, CIFAR100

from cifar_lab.config.loading.compose import ConfigLoader, compose
from cifar_lab.config.loading.overrides import path_override
from cifar_lab.config.schema import Config
from cifar_lab.config.settings import assign, flatten, idle_settings, parse_config, schema_fields
from cifar_lab.errors import CifarLabError
from cifar_lab.sweeps.space import Space

GROUPS = ("model", "data", "optimizer", "scheduler", "logger")
WRONG = [-7, float("nan"), float("inf"), [[1]], {"a": [1]}]


@pytest.mark.parametrize("name", ConfigLoader().choices_of("experiment"))
def test_every_experiment_composes(name):
    assert compose(f"experiment={name}").name == name


@pytest.mark.parametrize("choices", list(zip_longest(*map(ConfigLoader().choices_of, GROUPS))))
def test_every_choice_composes(choices):
    """One of each group at a time."""
    chosen = {group: choice for group, choice in zip(GROUPS, choices, strict=True) if choice}
    config = compose(*map("=".join, chosen.items()))
    assert {group: getattr(config, group).name for group in chosen} == chosen


def test_the_sgd_experiments_share_their_recipe():
    amp = compose("+experiment=wrn_amp")
    assert (amp.model.name, amp.model.arguments) == ("wrn", {"depth": 28, "width": 10})
    assert (amp.trainer.precision, amp.trainer.max_epochs) == ("16-mixed", 100)
    assert (amp.data.batch_size, amp.scheduler.milestones) == (512, [50, 80])
    assert (amp.optimizer.name, amp.optimizer.weight_decay) == ("sgd", 5e-4)
    assert compose("+experiment=layer10").optimizer == amp.optimizer
    lowmem = compose("+experiment=wrn_lowmem")
    assert lowmem.model.gradient_checkpointing
    assert (lowmem.trainer.precision, lowmem.trainer.accumulate_grad_batches) == ("bf16", 4)


def test_checksums_are_torchvisions():
    assert compose().data.download.md5 == CIFAR10.tgz_md5
    assert compose("data=cifar100").data.download.md5 == CIFAR100.tgz_md5


@pytest.mark.parametrize("key", dict(schema_fields()))
def test_wrong_values_of_every_setting_are_refused_by_name(key):
    default = flatten(Config().model_dump()).get(key, {})
    free_text = re.search(
        r"^name|^model\.|_target_|root|subset|labels|resume$|_from|project|tracking_uri", key
    )
    wrong = [*WRONG, *([] if free_text else ["nonsense"]), *([True] * (type(default) is not bool))]
    for value in wrong[key == "name" :]:  # -7 is a name
        settings = {}
        assign(settings, key, value)
        with pytest.raises(CifarLabError, match=re.escape(key)):
            parse_config(settings)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("+trainer.max_epoch=3", "Did you mean trainer.max_epochs?"),
        ("traner.devices=2", "Did you mean trainer.devices?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("modle=wrn", "Did you mean model?"),
        ("model=wnr", "Did you mean wrn?"),
        ("+experiment=wrn_apm", "Did you mean wrn_amp?"),
        ("trainer.strategy=dpp", "Did you mean d"),
        ("trainer.precision=bf61", "Did you mean bf16?"),
        ("data.batch_size=0", "data.batch_size=0 is not allowed"),
        ("trainer=3", "trainer is a group"),
        ("seed=1,2", "Add -m"),
        ("seed", "key=value"),
        ("seed=${nowhere}", "nowhere"),
        ("seed=???", "seed"),
        ("resume=nowhere", "not a run directory"),
    ],
)
def test_mistakes_are_explained(override, message):
    with pytest.raises(CifarLabError, match=re.escape(message)):
        compose(override)


@pytest.mark.parametrize("path", ["2026_12_25", "a=b/été (1)", "1e3", "it's, here", "true"])
def test_paths_stay_text(path):
    composed = ConfigLoader().compose([f"data.root={path}", f"hydra.run.dir={path}"])
    assert composed.config.data.root == path
    assert composed.run_dir.path == Path(path)
    config = compose(f"code_from={path}", f"data.labels={path}")
    assert (config.code_from, config.data.labels) == (path, str(Path(path).absolute()))


@pytest.mark.parametrize("path", ["a,b", "my runs/été", "'quoted'", "${x}, y", "a\\b"])
def test_an_override_that_we_print_names_one_path_in_a_sweep_too(path):
    space = Space.of(ConfigLoader(), [path_override("hydra.sweep.dir", Path(path))])
    assert not space.varied
    assert space.loader.compose(space.fixed).sweep_dir.path == Path(path)


def test_other_text_gets_the_quoting_that_works():
    with pytest.raises(CifarLabError, match="quote it") as caught:
        compose("logger.project=é=1")
    (suggestion,) = shlex.split(str(caught.value).split("quote it: ")[1])
    assert compose(suggestion).logger.project == "é=1"


def test_no_setting_needs_a_plus():
    config = compose("experiment=demo", "trainer.ddp.env.NCCL_IB_DISABLE=1")
    assert (config.data.name, config.trainer.ddp.env) == ("shapes", {"NCCL_IB_DISABLE": "1"})


def write_experiment(folder, content):
    (folder / "experiment").mkdir()
    (folder / "experiment" / "mine.yaml").write_bytes(content)


@pytest.mark.parametrize(
    "content",
    [
        b"# @package _global_\nseed: 7\n",
        b"\xef\xbb\xbf# @package _global_\r\nseed: 7\r\n",
        b"seed: 7",
    ],
)
def test_a_users_own_experiment(tmp_path, content):
    write_experiment(tmp_path, content)
    assert compose("+experiment=mine", config_dir=tmp_path).seed == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# @package _global_\ntrainer:\n  max_epoch: 1\n", "trainer.max_epochs"),
        (b"# @package _global_\nseed: [1\n", "mine.yaml"),
        (b"# @package _global_\nseed: 1\nseed: 2\n", "duplicate key"),
        (b"", "mine.yaml is empty"),
        (b"seed: '7'", "without quotes"),
        ("seed: 7".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_mistakes_in_a_users_file_are_explained(tmp_path, content, message):
    write_experiment(tmp_path, content)
    with pytest.raises(CifarLabError, match=message):
        compose("+experiment=mine", config_dir=tmp_path)


def test_a_setting_that_the_choice_does_not_read_gets_a_notice():
    assert list(idle_settings(compose("optimizer=muon", "+experiment=demo"))) == []
    notices = idle_settings(compose("optimizer.momentum=0.5"))
    assert list(notices) == ["optimizer.momentum has no effect with optimizer=adam."]


def test_a_search_is_not_run_as_one_job():
    with pytest.raises(CifarLabError, match="Add -m"):
        ConfigLoader().compose_run(["+search=optimizer"])


def test_a_choice_may_be_spelled_as_reports_spell_it():
    assert compose("model.name=wrn", "data.name=cifar100") == compose("model=wrn", "data=cifar100")
    assert compose("model.name=mine").model.name == "mine"


def test_an_unknown_users_home_stays_a_plain_name():
    assert ConfigLoader().compose(["hydra.run.dir=~nobody9/x"]).run_dir.path == Path("~nobody9/x")


@pytest.mark.parametrize(
    ("overrides", "name"),
    [("", None), ("+experiment=wrn_amp", "wrn_amp"), ("+experiment=fast90 name=7", "7")],
)
def test_a_run_is_named_after_its_experiment_unless_it_has_a_name(overrides, name):
    assert compose(*overrides.split()).name == name
