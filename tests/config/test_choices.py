"""A choice means the same in a file as on the command line, and a target takes only its own."""

import pytest
import torch

from cifar_lab import compose
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.targets.instantiate import build
from cifar_lab.config.targets.networks import build_network
from cifar_lab.errors import CifarLabError
from cifar_lab.runs.identity import Identity
from cifar_lab.runs.user_code import Code
from tests.helpers import own

RMSPROP = "optimizer: {_target_: torch.optim.RMSprop, alpha: 0.9, lr: 0.01}"


def digest(config):
    return Identity.of(config, Code()).digest


@pytest.fixture
def composed(tmp_path):
    def with_file(text, *overrides, file="experiment/mine.yaml"):
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text)
        chosen = ["+experiment=mine"] * file.startswith("experiment")
        return ConfigLoader(tmp_path).compose([*chosen, *overrides])

    return with_file


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        ("model: {name: resnet20}", "model=resnet20"),
        ("model: resnet20", "model=resnet20"),
        ("model.name: ResNet20", "model=resnet20"),
        ("model: wrn\nmodel.depth: 16", "model=wrn model.depth=16"),
        ("optimizer: {name: sgd, nesterov: true}", "optimizer=sgd optimizer.nesterov=true"),
        ("data: cifar100\nscheduler: cosine", "data=cifar100 scheduler=cosine"),
        ("optimizer.lr: 0.001", "optimizer.lr=0.001"),
        (
            "data: {augment.cutout: 8}\ndata.batch_size: 64",
            "data.augment.cutout=8 data.batch_size=64",
        ),
        ("experiment: fast94\nseed: 3", "+experiment=fast94 seed=3"),
        ("defaults: [fast90]\nmodel: resnet20", "+experiment=fast90 model=resnet20"),
        (RMSPROP, " ".join(own("optimizer", "torch.optim.RMSprop", alpha=0.9, lr=0.01))),
        ("model: {_target_: tests.probes.Small}", "model._target_=tests.probes.Small"),
        ("trainer.max_time: '1:30:00'", "trainer.max_time.minutes=90"),
    ],
)
def test_a_file_means_what_the_command_line_means(composed, text, typed):
    assert composed(text).config == compose(*typed.split(), "name=mine")


def test_a_yml_file_is_found(composed):
    assert composed("seed: 7", file="experiment/mine.yml").config.seed == 7


@pytest.mark.parametrize(
    ("text", "typed", "alone"),
    [
        ("model: {name: resnet20}", "model=wrn", "model=wrn"),
        ("model: {name: speednet, widths: [8,8,8]}", "model=resnet20", "model=resnet20"),
        (RMSPROP, "optimizer=sgd", "optimizer=sgd optimizer.lr=0.01"),
        ("loss: {_target_: a.Focal, gamma: 2}", "loss=cross_entropy", "seed=0"),
        ("loss: {_target_: a.Focal, gamma: 2}", "loss._target_=null", "seed=0"),
        ("metrics: {top5: {_target_: a.b}}", "metrics.top5._target_=null", "seed=0"),
    ],
)
def test_the_command_line_wins_over_a_file(composed, text, typed, alone):
    config = composed(text, typed).config
    assert config == compose(*alone.split(), "name=mine")
    assert digest(config) == digest(compose(*alone.split()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: resnet21", "mine.yaml: there is no model called resnet21. Did you mean resnet20"),
        ("optimizer.lr: 1\noptimizer: {lr: 2}", "sets optimizer.lr twice"),
        ("trainer: {callbacks: [{_target_: a.B}]}", "trainer.callbacks cannot be a list"),
        ("trainer: {max_time: 1:30:00}", "a time in quotes"),
    ],
)
def test_what_a_file_leaves_unclear_is_refused(composed, text, message):
    with pytest.raises(CifarLabError, match=message):
        composed(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [("model: {name: resnet20}", "override /model: resnet20"), ("optimizer.lr: 1", "has a dot")],
)
def test_a_file_that_hydra_finds_by_itself_is_never_misread(composed, tmp_path, text, message):
    with pytest.raises(CifarLabError, match=message):
        composed(text, f"hydra.searchpath=[file://{tmp_path}]")


def test_hydras_callbacks_in_a_file_get_a_notice(composed):
    (notice,) = composed("hydra: {callbacks: {mine: {_target_: a.B, c: 1}}}").notices
    assert notice.startswith("hydra.callbacks has no effect")


def test_a_users_group_file_is_a_choice(composed):
    text = "_target_: torch.optim.Adamax\n_partial_: true\nlr: 0.02"
    chosen = composed(text, "+experiment=resnet20", "optimizer=mine", file="optimizer/mine.yaml")
    optimizer = chosen.config.optimizer
    assert (optimizer.name, optimizer.arguments) == ("Adamax", {"_partial_": True})
    assert (optimizer.lr, optimizer.weight_decay) == (0.02, 0)
    assert chosen.notices == tuple(
        f"experiment/resnet20 sets optimizer.{name}, which Adamax does not get."
        for name in ("lr", "weight_decay", "momentum")
    )
    text = "_target_: torch.nn.MultiMarginLoss\np: 2"
    chosen = composed(text, "loss=mine", "+experiment=fast90", file="loss/mine.yaml")
    assert chosen.config.loss.arguments == {"p": 2}


def test_a_recipe_takes_another_model():
    recipe, other = compose("+experiment=fast90"), compose("+experiment=fast90", "model=resnet20")
    assert other == recipe.model_copy(update={"model": compose("model=resnet20").model})
    assert compose({"experiment": "fast90", "model": "resnet20"}) == other


@pytest.mark.parametrize("choice", ["+experiment=fast90", "optimizer=sgd"])
def test_no_choice_is_mixed_into_a_whole_config(choice):
    with pytest.raises(CifarLabError, match="has made its choices"):
        compose(compose(), choice)


def test_a_name_that_is_no_model_is_said_to_be_a_label(composed):
    (notice,) = composed("model: {name: resnet34}").notices
    assert notice.endswith("only a label for model/simple_cnn.")


def test_a_typo_is_never_dropped_as_inherited(composed):
    assert composed("model: {dept: 16}", "model=wrn").config.model.arguments["dept"] == 16


@pytest.mark.parametrize(
    ("overrides", "name", "arguments"),
    [
        ("model._target_=tests.probes.Small", "Small", {}),
        ("model._target_=tests.probes.Dropping", "Dropping", {"dropout": 0.0}),
        ("+experiment=fast90 model._target_=torchvision.models.resnet18", "resnet18", {}),
        ("model._target_=tests.probes.Small model.name=mine model.hidden=4", "mine", {"hidden": 4}),
    ],
)
def test_a_users_model_has_its_own_name_and_arguments(overrides, name, arguments):
    config = compose(*overrides.split())
    assert (config.model.name, config.model.arguments) == (name, arguments)
    assert compose(config, "seed=0") == config


def test_a_loss_keeps_the_label_smoothing_only_if_it_takes_it():
    loader, recipe = ConfigLoader(), ["+experiment=fast90"]
    takes = loader.compose(recipe + own("loss", "torch.nn.CrossEntropyLoss"))
    assert (takes.config.loss.arguments, takes.notices) == ({"label_smoothing": 0.2}, ())
    lacks = loader.compose(recipe + own("loss", "torch.nn.NLLLoss"))
    assert lacks.config.loss.arguments == {}
    assert "loss.label_smoothing" in lacks.notices[0]


def test_the_order_of_transforms_tells_jobs_apart():
    first, second = (own(f"data.augment.transforms.{name}", "a.b") for name in "ab")
    assert digest(compose(*first, *second)) != digest(compose(*second, *first))


def test_a_function_is_found_before_the_module_of_its_name():
    arguments = {"init_weights": False, "aux_logits": False}
    assert build_network("torchvision.models.googlenet", arguments, 3).fc.out_features == 3


def test_nested_targets_follow_hydras_rules_and_text_stays_text(monkeypatch):
    monkeypatch.setenv("SECRET", "resolved")
    node = {
        "_target_": "builtins.dict",
        "layers": [{"_target_": "torch.nn.Linear", "_args_": [2], "out_features": 3}],
        "later": {"_target_": "torch.nn.Dropout", "_partial_": True, "p": 0.25},
        "raw": {"_target_": "builtins.dict", "_recursive_": False, "x": {"_target_": "a.b"}},
        "text": ["${oc.env:SECRET}", "???"],
    }
    built = build(node, "model")
    assert built["layers"][0].weight.shape == torch.Size([3, 2])
    assert built["later"](inplace=True).p == 0.25
    assert built["raw"] == {"x": {"_target_": "a.b"}}
    assert built["text"] == node["text"]
