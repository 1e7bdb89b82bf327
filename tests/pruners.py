"""Ways in which a user prunes and quantises a network."""

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import parametrize, prune

from cifar_lab import Classifier


def layers_of(network):
    return [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def prune_globally(network, amount):
    chosen = [(layer, "weight") for layer in layers_of(network)]
    prune.global_unstructured(chosen, prune.L1Unstructured, amount=amount)


class Pruned(Classifier):
    def __init__(self, network, amount=0.5, **kwargs):
        super().__init__(network, **kwargs)
        prune_globally(self.network, amount)


def pruned_network(num_classes):
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten())
    prune.l1_unstructured(network[0], "weight", 0.5)
    return network.append(nn.Linear(16, num_classes))


class Gradual(Callback):
    """Prunes within epochs, a BatchNorm too, and makes one layer's pruning permanent."""

    def on_train_batch_start(self, trainer, module, batch, index):
        place, layers = batch.place, layers_of(module.network)
        is_first = index % trainer.accumulate_grad_batches == 0
        if is_first and place.step in (2, 3, 7):
            for layer in layers:
                prune.l1_unstructured(layer, "weight", 0.2)
            norm = next(m for m in module.network.modules() if hasattr(m, "running_mean"))
            prune.l1_unstructured(norm, "weight", 1)
        if is_first and place.step == 5:
            prune.remove(layers[1], "weight")


class Rounded(nn.Module):
    """Fake quantisation with a learned step, and gradients that pass straight through."""

    def __init__(self):
        super().__init__()
        self.step = nn.Parameter(torch.tensor(0.1))

    def forward(self, weight):
        levels = weight / self.step
        return (levels.round().detach() + (levels - levels.detach())) * self.step


def quantise(network):
    for layer in layers_of(network):
        if not parametrize.is_parametrized(layer):
            parametrize.register_parametrization(layer, "weight", Rounded())


class Quantised(Classifier):
    def __init__(self, network, **kwargs):
        super().__init__(network, **kwargs)
        quantise(self.network)


class Observed(Classifier):
    """With torch's own quantiser, which follows the range of the weights even in eval mode."""

    def __init__(self, network, **kwargs):
        super().__init__(network, **kwargs)
        for layer in layers_of(self.network):
            quantiser = FakeQuantize(quant_min=0, quant_max=7)
            parametrize.register_parametrization(layer, "weight", quantiser)


class Stepped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("step", torch.tensor(step))

    forward = Rounded.forward


class Coarse(Classifier):
    """Its setting lies in a buffer."""

    def __init__(self, network, step, **kwargs):
        super().__init__(network, **kwargs)
        parametrize.register_parametrization(layers_of(self.network)[0], "weight", Stepped(step))


class QuantiseAtStart(Callback):
    def on_fit_start(self, trainer, module):
        quantise(module.network)


class QuantiseLate(Callback):
    def on_train_epoch_end(self, trainer, module):
        quantise(module.network)


class GradSampleModule(nn.Sequential):
    """Stands in for Opacus's, which is known by its name and its package."""

    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(3 * 32 * 32, num_classes))


class DPOptimizer(torch.optim.SGD):
    pass


GradSampleModule.__module__ = DPOptimizer.__module__ = "opacus.stand_in"
