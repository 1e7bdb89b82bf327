"""One test for each private part of a library that the package rests on.

When one fails after an upgrade, its docstring names the file to mend.
"""

import importlib.util
import inspect
import logging
import warnings

import hydra
import pytest
import torch
import torchmetrics
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from omegaconf import OmegaConf
from torch import distributed, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils import prune
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from cifar_lab.config import CONF_DIR
from cifar_lab.config.hardware.accelerators import CPU
from cifar_lab.config.loading import hydra_internals
from cifar_lab.config.loading.compose import ConfigLoader
from cifar_lab.config.loading.user_files import LimitedFileSource
from cifar_lab.kernels import operators
from cifar_lab.kernels.library import suits_this_cpu, targets
from cifar_lab.kernels.modules import _global_hooks, _own_hooks


def test_pruning_names_its_tensor_and_flattens_by_the_public_function(monkeypatch):
    """models/masks.py"""
    layer, callers, flatten = nn.Linear(2, 2), [], nn.utils.parameters_to_vector

    def watched(tensors):
        callers.append(inspect.stack()[1].frame.f_globals["__name__"])
        return flatten(tensors)

    monkeypatch.setattr(nn.utils, "parameters_to_vector", watched)
    prune.global_unstructured([(layer, "bias")], prune.L1Unstructured, amount=1)
    assert set(callers) == {prune.__name__}
    assert [hook._tensor_name for hook in layer._forward_pre_hooks.values()] == ["bias"]
    assert isinstance(vars(prune.BasePruningMethod)["apply"], classmethod)


def test_model_pruning_keeps_its_choices_where_we_change_them():
    """training/callbacks/pruning.py"""
    layer = nn.Linear(2, 2)
    callback = ModelPruning("l1_unstructured", parameter_names=["bias"])
    callback.setup(None, layer, "fit")
    assert (callback._parameter_names, callback._make_pruning_permanent) == (["bias"], True)
    local = ModelPruning("l1_unstructured", use_global_unstructured=False)
    assert local._pruning_method_name == "l1_unstructured"
    assert callback._parameters_to_prune == [(layer, "bias")]
    (kept,) = callback._original_layers.values()
    assert (kept["names"], type(kept["data"])) == ([(0, "bias")], nn.Linear)
    assert "self._copy_param(" in inspect.getsource(callback.apply_lottery_ticket_hypothesis)


def test_hydras_singletons_can_be_set_aside():
    """config/loading/hydra_internals.py"""
    with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        callers = GlobalHydra.instance()
        with hydra_internals.own_hydra(CONF_DIR, LimitedFileSource) as own:
            assert own is not callers
        assert GlobalHydra.instance() is callers


def test_hydras_source_of_files_can_be_replaced():
    """config/loading/hydra_internals.py"""
    with hydra_internals.own_hydra(CONF_DIR, LimitedFileSource) as own:
        assert LimitedFileSource in map(type, own.config_loader().get_sources())
    assert SourcesRegistry.instance().resolve("file") is not LimitedFileSource


def test_hydras_source_names_a_file_and_reads_its_header():
    """config/loading/hydra_internals.py"""
    source = hydra_internals.FolderSource("main", f"file://{CONF_DIR}")
    assert source.file_of("model/wrn") == CONF_DIR / "model" / "wrn.yaml"
    assert source.header_of("# @package _global_\nseed: 1\n") == {"package": "_global_"}


def test_hydra_tells_of_each_file_that_it_merges():
    """config/loading/hydra_internals.py"""
    with ConfigLoader().hydra():
        _, layers = hydra_internals.compose_in_layers("config", ["model=wrn"])
    assert [layer.name for layer in layers[:3]] == ["schema_defaults", "config", "model/wrn"]


def test_values_that_come_later_give_hydras_own_result():
    """config/loading/hydra_internals.py"""
    given = ["++seed=3", "model=wrn", "hydra.run.dir=here", "++model.more={a:[1,2]}"]
    with ConfigLoader().hydra():
        whole = hydra.compose("config", given, return_hydra_config=True)
        tree, _ = hydra_internals.compose_in_layers("config", given)
    assert OmegaConf.to_container(tree) == OmegaConf.to_container(whole)


def test_hydras_resolver_reads_the_tree_that_it_is_handed():
    """config/loading/hydra_internals.py"""
    assert ConfigLoader().compose(["name='${hydra:job.name}'"]).config.name == "train"


def test_hydras_launchers_get_callbacks():
    """config/loading/hydra_internals.py"""
    with ConfigLoader().hydra() as own:
        context = hydra_internals.launcher_context(own, OmegaConf.create({"hydra": {}}))
    assert context.callbacks.callbacks == []


def test_lightning_asks_for_sigterm_through_one_method():
    """training/trainer.py"""
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(_TrainingEpochLoop.advance)


def test_lightning_loads_the_loggers_step_by_its_name():
    """training/callbacks/saving.py"""
    loop = Trainer(accelerator="cpu", logger=False).fit_loop.epoch_loop
    loop.on_load_checkpoint({"_batches_that_stepped": 7})
    assert loop.on_save_checkpoint()["_batches_that_stepped"] == 7


def test_lightnings_ddp_wraps_the_model_in_one_method():
    """parallel/strategies/ddp.py"""
    assert "self._setup_model(self.model)" in inspect.getsource(DDPStrategy.configure_ddp)


def test_ddp_can_take_its_hooks_off():
    """parallel/strategies/ddp.py"""
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        layer, exchanges = nn.Linear(2, 2), []
        wrapped = nn.parallel.DistributedDataParallel(layer)
        wrapped.register_comm_hook(None, lambda _, bucket: exchanges.append(bucket))
        loss = wrapped(torch.ones(2)).sum()
        wrapped._remove_autograd_hooks()
        loss.backward()
        assert not exchanges
    finally:
        distributed.destroy_process_group()


def test_a_metric_keeps_its_last_batchs_value():
    """training/callbacks/logged_values.py"""
    metric = torchmetrics.MeanMetric()
    metric(1.0), metric(5.0)
    assert (metric._forward_cache, metric.compute()) == (5, 3)


def test_torchmetrics_wants_only_a_logger_of_its_own_init():
    """imports.py. tests/test_start.py tries the whole of it, in a new process."""
    assert torchmetrics._logger is logging.getLogger("torchmetrics")


def test_a_convolution_goes_through_conv_forward():
    """kernels/modules.py"""
    conv = nn.Conv2d(1, 1, 1)
    conv._conv_forward = lambda *arguments: arguments[1:]
    assert conv(None) == (conv.weight, conv.bias)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_can_be_seen(kind):
    """kernels/modules.py"""
    layer, module = nn.ReLU(), nn.modules.module
    assert not any((*_own_hooks(layer), *_global_hooks(module)))
    getattr(layer, f"register_{kind}_hook")(print)
    assert any(_own_hooks(layer))
    with pytest.MonkeyPatch.context() as patch:  # torch never forgets the kind of backward hook
        patch.setattr(module, "_global_is_full_backward_hook", None)
        with getattr(module, f"register_module_{kind}_hook")(print):
            assert any(_global_hooks(module))


def test_transforms_and_dispatch_modes_can_be_seen():
    """kernels/operators.py"""
    seen = [operators.is_transformed()]
    torch.vmap(lambda x: seen.append(operators.is_transformed()) or x)(torch.ones(2))
    with torch.autograd.forward_ad.dual_level():
        seen.append(operators.is_transformed())
    seen.append(operators.is_dispatched())
    with FlopCounterMode(display=False):
        seen.append(operators.is_dispatched())
    assert seen == [False, True, True, False, True]


def test_batched_gradients_can_be_seen():
    """kernels/operators.py"""
    leaf, seen = torch.ones(2, requires_grad=True), []
    for gradient, are_batched in ((torch.ones(2), False), (torch.eye(2), True)):
        (doubled := 2 * leaf).register_hook(lambda grad: seen.append(operators.needs_torch(grad)))
        torch.autograd.grad(doubled, leaf, gradient, is_grads_batched=are_batched)
    assert seen == [False, True]


@pytest.mark.skipif(not targets(), reason="needs Linux, and AVX2 or NEON")
def test_torchs_extension_leads_to_its_threads():
    """kernels/library.py"""
    assert suits_this_cpu()


def test_a_layer_reads_its_buffers_from_one_dictionary():
    """models/surgery.py"""
    norm = nn.BatchNorm2d(1)
    vars(norm)["_buffers"] = {"running_mean": (own := torch.ones(1))}
    assert norm.running_mean is own


def test_the_layers_with_statistics_have_one_base():
    """models/surgery.py"""
    assert all(
        issubclass(k, _NormBase) for k in (nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm2d)
    )
    assert not issubclass(nn.GroupNorm, _NormBase)


def test_a_tensor_counts_its_changes():
    """models/checkpointing.py"""
    tensor = torch.zeros(1)
    before = tensor._version
    assert tensor.add_(1)._version == before + 1


def test_a_function_can_be_kept_from_the_compiler():
    """models/checkpointing.py"""
    assert torch._disable_dynamo(lambda x: x + 1)(1) == 2


def test_pytree_walks_nested_outputs():
    """models/checkpointing.py and models/outputs.py"""
    assert pytree.tree_leaves({"a": (1, [2])}) == [1, 2]
    assert pytree.tree_map(max, {"a": (1, 4)}, {"a": (2, 3)}) == {"a": (2, 4)}


@pytest.mark.slow
def test_the_compiler_counts_its_graphs_and_stops_at_its_limit():
    """training/callbacks/compiling.py"""
    from torch._dynamo import config, utils

    before = utils.counters["stats"]["unique_graphs"]
    doubled = torch.compile(lambda x: 2 * x, backend="eager", dynamic=False)
    with config.patch(recompile_limit=2):
        for size in (2, 3, 4):
            doubled(torch.ones(size))
    assert utils.counters["stats"]["unique_graphs"] == before + 2


def test_a_compiled_network_prefixes_its_keys():
    """training/module/first_weights.py"""
    assert "_orig_mod.weight" in torch.compile(nn.Linear(1, 1), backend="eager").state_dict()


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        *((name, (2.0,), 8) for name in ("add", "add_")),
        *((name, (2.0,), 4) for name in ("sub", "sub_")),
        *((name, (2.0,), 3) for name in ("div", "div_")),
        ("mul_", (2.0,), 12),
        ("norm", (), 6),
        ("clamp_min", (7.0,), 7),
        ("copy_", ([torch.ones(1)],), 1),
        ("lerp_", ([torch.zeros(1)], 0.5), 3),
    ],
)
def test_operations_on_lists_of_tensors(name, arguments, expected):
    """training/module/optimization.py, optim/muon.py and models/norm_groups.py"""
    tensors = [torch.tensor([6.0])]
    results = getattr(torch, f"_foreach_{name}")(tensors, *arguments)
    assert (tensors if name.endswith("_") else results)[0] == expected


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies_plain_matrices():
    """optim/muon.py"""
    left, right = torch.randn(3, 5), torch.randn(5, 7)
    found = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    torch.testing.assert_close(found, left @ right)


def test_a_scheduler_can_be_told_that_the_optimizer_has_stepped():
    """optim/stepping.py"""
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer._opt_called = True
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_an_optimizer_keeps_its_hooks_for_loading():
    """optim/state.py"""
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    optimizer.register_load_state_dict_pre_hook(print)
    assert list(optimizer._optimizer_load_state_dict_pre_hooks.values()) == [print]


def test_the_exporters_chatty_logger_keeps_its_name():
    """inference/onnx.py"""
    assert importlib.util.find_spec("torch.onnx._internal.exporter._registration")


def test_torch_says_whether_the_cpu_has_bf16():
    """config/hardware/accelerators.py"""
    assert isinstance(CPU.has_bf16(0), bool)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a torch built for CUDA")
def test_torch_counts_the_gpus_by_the_driver():
    """config/hardware/accelerators.py"""
    with warnings.catch_warnings(action="ignore"):
        assert isinstance(torch._C._cuda_getDeviceCount(), int)
