import shutil

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from benchmarks.differences import differences
from cifar_lab import Classifier
from cifar_lab.errors import CifarLabError
from cifar_lab.models.masks import allow_pruning_channels_last, sparsity
from cifar_lab.runs.directory import update_summary
from tests.helpers import (
    CONVNET,
    MLP,
    TRUST,
    checkpoint_of,
    interrupt,
    largest_gap,
    own,
    probe,
    resume,
    struck_like_calm,
    train,
    weights_of,
)
from tests.pruners import layers_of, prune_globally, pruned_network

AVERAGED = (*CONVNET, "average.decay=0.5")
MODEL_PRUNING = "lightning.pytorch.callbacks.ModelPruning"
LIGHTNING = own(
    "trainer.callbacks.prune",
    MODEL_PRUNING,
    pruning_fn="l1_unstructured",
    parameter_names="[weight]",
)
WAYS = {
    "module": own("module", "tests.pruners.Pruned"),
    "gradual": own("trainer.callbacks.prune", "tests.pruners.Gradual"),
    "lightning": LIGHTNING,
    "quantised": own("module", "tests.pruners.Quantised"),
    "quantised at the start": own("trainer.callbacks.round", "tests.pruners.QuantiseAtStart"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each has been seen to resume bit for bit, within an epoch and at its end."""
    made = {}

    def run_of(way):
        if way not in made:
            folder = tmp_path_factory.mktemp("pruned")
            made[way] = struck_like_calm(folder, *AVERAGED, *WAYS[way], steps="[3,5,7]")
        return made[way]

    return run_of


def zeros_in(network):
    return torch.cat([layer.weight.flatten() == 0 for layer in layers_of(network)])


def slow_but(quick, ways):
    return [pytest.param(way, marks=[pytest.mark.slow] * (way not in quick)) for way in ways]


@pytest.mark.parametrize("way", slow_but(["lightning", "quantised"], WAYS))
def test_it_resumes_opens_and_starts_a_run(tmp_path, runs, way):
    done = runs(way)
    assert done.summary["loading_problem"] is None
    assert done.config["trainer"]["channels_last"]
    loaded = done.load_model(trust_code=way == "quantised").network
    zeros = zeros_in(loaded.average if way == "quantised" else loaded)
    assert done.summary["sparsity"] == pytest.approx(zeros.double().mean().item(), abs=1e-12)
    assert done.summary["sparsity"] > 0.3

    again = train(tmp_path, *CONVNET, f"init_from={done.path}", "trainer.max_steps=0")
    assert again.predictions.logits == pytest.approx(done.predictions.logits, abs=1e-5)
    assert again.summary["sparsity"] == done.summary["sparsity"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["lightning", "quantised"])
def test_it_exports_with_its_zeros(tmp_path, runs, way):
    onnx = pytest.importorskip("onnx")
    from cifar_lab.inference.onnx import export_onnx

    assert export_onnx(runs(way).load_model(trust_code=True), tmp_path / "m.onnx") < 1e-4
    if way == "lightning":
        stored = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
        filters = [(array == 0).mean() for array in stored if array.shape[2:] == (3, 3)]
        assert len(filters) > 5
        assert max(filters) > 0.75


@pytest.mark.slow
def test_scoring_does_not_move_torchs_own_quantiser(tmp_path):
    pytest.importorskip("onnx")
    from cifar_lab.inference.onnx import export_onnx

    recipe = (*CONVNET, *own("module", "tests.pruners.Observed"))
    done = struck_like_calm(tmp_path, *recipe)
    assert done.summary["loading_problem"] is None
    often = train(tmp_path / "often", *recipe, "trainer.val_check_interval=1")
    assert largest_gap(weights_of(often.path), weights_of(done.path)) == 0
    model = done.load_model(trust_code=True)
    assert export_onnx(model, tmp_path / "m.onnx") < 1e-4
    assert all(2 < len(layer.weight.unique()) <= 8 for layer in layers_of(model))


@pytest.mark.slow
def test_lightning_prunes_whole_channels_of_the_layers_that_have_some(tmp_path):
    whole = {"pruning_fn": "ln_structured", "pruning_dim": 1, "pruning_norm": 2, "amount": 0.25}
    pruning = own("trainer.callbacks.prune", MODEL_PRUNING, use_global_unstructured=False, **whole)
    done = train(tmp_path, *CONVNET, *pruning, "trainer.max_epochs=1")
    head = layers_of(done.load_model())[-1].weight
    assert (head == 0).all(0).float().mean() == (head == 0).float().mean() == 0.25


def test_lightning_prunes_the_network_alone_and_rewinds_it_every_time(tmp_path, runs):
    state = weights_of(runs("lightning").path)
    masks = {key: mask for key, mask in state.items() if key.endswith("_mask")}
    own_masks = [mask.flatten() for key, mask in masks.items() if key.startswith("network.")]
    assert torch.cat(own_masks).mean().item() == pytest.approx(0.25, abs=1e-4)
    first = weights_of(train(tmp_path, *CONVNET, "trainer.max_steps=0").path)
    for key in (key for key in masks if key.startswith("network.")):
        assert torch.equal(masks[key], masks[key.replace("network.", "average.")])
        assert torch.equal(state[key.replace("_mask", "_orig")], first[key.removesuffix("_mask")])


def test_the_average_of_a_pruned_network_is_the_mean_under_the_latest_mask(tmp_path):
    recipe = (*AVERAGED, *WAYS["gradual"], "trainer.save_at_steps=[2,3]", "trainer.max_steps=3")
    train(tmp_path, *recipe)
    before, after = (checkpoint_of(tmp_path, f"step-{n}")["state_dict"] for n in (2, 3))
    key = next(key for key in after if key.startswith("average.") and key.endswith("_orig"))
    trained = after[key.replace("average.", "network.")]
    torch.testing.assert_close(after[key], before[key.removesuffix("_orig")].lerp(trained, 0.75))
    assert after[key.replace("_orig", "_mask")].unique().tolist() == [0, 1]


@pytest.mark.slow
def test_a_second_stage_keeps_the_masks_and_prunes_further(tmp_path, runs):
    first = runs("module")
    start = (*CONVNET, f"init_from={first.path}", "trainer.max_steps=4")
    zeros = zeros_in(first.load_model().network)
    assert zeros.double().mean().item() == pytest.approx(0.5, abs=1e-4)
    assert torch.equal(zeros_in(train(tmp_path / "same", *start).load_model().network), zeros)
    further = struck_like_calm(tmp_path, *start, *WAYS["module"], steps="[2]")
    assert further.summary["sparsity"] == pytest.approx(0.75, abs=1e-4)
    assert zeros_in(further.load_model().network)[zeros].all()


def test_a_network_that_prunes_itself_keeps_its_mask_over_dense_weights(tmp_path):
    dense = pruned_network(10)
    prune.remove(dense[0], "weight")
    nn.init.ones_(dense[0].weight)
    torch.save(dense.state_dict(), tmp_path / "dense.pt")
    recipe = (*own("model", "tests.pruners.pruned_network"), "trainer.max_steps=0")
    done = train(tmp_path / "run", *recipe, f"init_from={tmp_path / 'dense.pt'}")
    weight = done.load_model(trust_code=True).network[0].weight
    assert (weight.unique().tolist(), weight.mean().item()) == ([0, 1], 0.5)


def test_a_second_stage_goes_on_from_the_unrounded_weights(tmp_path, runs):
    first = runs("quantised")
    recipe = (*AVERAGED, *WAYS["quantised"], f"init_from={first.path}", "trainer.max_steps=0")
    state, earlier = weights_of(train(tmp_path, *recipe).path), weights_of(first.path)
    assert any(key.endswith("weight.0.step") for key in state)
    for key, value in state.items():
        assert torch.equal(value, earlier[key.replace("network.", "average.")]), key


def test_a_second_stage_keeps_a_quantisers_range(tmp_path):
    recipe = (*CONVNET, *own("module", "tests.pruners.Observed"))
    first = train(tmp_path / "first", *recipe, "trainer.max_steps=3")
    second = train(tmp_path / "second", *recipe, f"init_from={first.path}", "trainer.max_steps=0")
    assert any(key.endswith("max_val") for key in weights_of(first.path))
    assert largest_gap(weights_of(second.path), weights_of(first.path)) == 0
    assert (second.predictions.logits == first.predictions.logits).all()


def test_a_second_stage_with_other_settings_keeps_its_own_buffers(tmp_path):
    fine, coarse = (own("module", "tests.pruners.Coarse", step=step) for step in (0.125, 0.5))
    first = train(tmp_path / "first", *CONVNET, *fine, "trainer.max_steps=1")
    start = (f"init_from={first.path}", "trainer.max_steps=0")
    state = weights_of(train(tmp_path / "second", *CONVNET, *coarse, *start).path)
    assert [value.item() for key, value in state.items() if key.endswith(".step")] == [0.5]
    (key,) = (key for key in state if key.endswith(".original"))
    assert state[key].equal(weights_of(first.path)[key])


def test_a_pruned_checkpoint_loads_as_a_module(runs):
    path = runs("lightning").path
    assert largest_gap(Classifier.load_from_checkpoint(path).state_dict(), weights_of(path)) == 0


@pytest.mark.slow
def test_a_late_parametrization_opens_and_says_why_it_cannot_resume(tmp_path):
    recipe = (*MLP, "average.decay=0.5", *own("trainer.callbacks.q", "tests.pruners.QuantiseLate"))
    done = train(tmp_path / "calm", *recipe)
    assert done.summary["loading_problem"] is None
    assert len(layers_of(done.load_model().network)[0].weight.unique()) < 10
    with pytest.raises(CifarLabError, match="Register a parametrization before training"):
        resume(interrupt(tmp_path / "struck", *recipe, steps="[7]"), TRUST)


@pytest.mark.parametrize("way", slow_but(["lightning"], ["lightning", "quantised at the start"]))
def test_a_run_that_was_stopped_in_its_test_scores_the_same(tmp_path, runs, way):
    shutil.copytree(runs(way).path, tmp_path / "run")
    update_summary(tmp_path / "run", status="interrupted", test_loss=None)
    tested = resume(tmp_path / "run", TRUST).summary
    assert tested["test_loss"] == pytest.approx(runs(way).summary["test_loss"], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["gradual", "lightning", "quantised"])
def test_it_learns_the_same_on_two_ranks_with_accumulation_and_a_kill(tmp_path, way):
    recipe = (*AVERAGED, *WAYS[way], "model.dropout=0", "model.norm_batch=6")
    recipe += ("trainer.precision=64", "trainer.save_at_steps=[0,6,9]")
    plain = train(tmp_path / "plain", *recipe)
    split = ("trainer.devices=2", "trainer.accumulate_grad_batches=2")
    kill = probe("Signal", steps="[9]", name="SIGKILL")
    with pytest.raises(CifarLabError, match="killed by SIGKILL"):
        train(tmp_path / "struck", *recipe, *split, *kill)
    assert checkpoint_of(tmp_path / "struck")["global_step"] == 6
    struck = resume(tmp_path / "struck", TRUST, "trainer.callbacks.Signal._target_=null")
    assert differences(struck.path, plain.path, tolerance=1e-6) == []
    for name in ("step-0", "step-6", "step-9"):
        one, other = (checkpoint_of(run.path, name)["state_dict"] for run in (struck, plain))
        assert largest_gap(one, other) < 1e-6


@pytest.mark.slow
def test_hogwild_trains_under_fixed_masks_and_refuses_new_ones(tmp_path):
    workers = (*MLP, "trainer.strategy=cpu-multiprocess", "trainer.devices=2")
    done = train(tmp_path / "fixed", *workers, *WAYS["module"], "trainer.save_at_steps=[0,3]")
    assert done.summary["sparsity"] == pytest.approx(0.5, abs=1e-3)
    assert checkpoint_of(done.path, "step-3")["global_step"] == 3
    with pytest.raises(CifarLabError, match="Hogwild's workers would prune"):
        train(tmp_path / "new", *workers, *LIGHTNING)


@pytest.mark.parametrize(
    "method",
    [
        lambda network: prune_globally(network, 0.4),
        lambda network: prune.l1_unstructured(network[0], "weight", 0.4),
        lambda network: prune.l1_unstructured(network[0], "weight", 9, -1 / network[0].weight),
        lambda network: prune.random_unstructured(network[0], "weight", 0.4),
        lambda network: prune.ln_structured(network[0], "weight", 0.5, 2, 0),
    ],
)
def test_channels_last_filters_get_the_same_masks_and_keep_their_layout(method):
    allow_pruning_channels_last()
    found = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(3, 4, 3)).to(memory_format=layout)
        method(network)
        assert 0 < sparsity(network) == (network[0].weight == 0).sum().item() / 108
        found.append(prune.remove(network[0], "weight").weight)
        assert found[-1].is_contiguous(memory_format=layout)
    assert torch.equal(*found)


@pytest.mark.parametrize(
    ("seam", "name"), [("model", "GradSampleModule"), ("optimizer", "DPOptimizer")]
)
def test_opacus_is_refused_by_name(tmp_path, seam, name):
    with pytest.raises(CifarLabError, match=f"Opacus's {name}"):
        train(tmp_path / "run", *own(seam, f"tests.pruners.{name}"))
    assert not (tmp_path / "run").exists()
