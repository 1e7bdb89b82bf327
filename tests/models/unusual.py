"""Ordinary networks with habits that a change to them could break."""

import random
from collections import namedtuple
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from cifar_lab import Classifier


def conv(inputs=16):
    return nn.Conv2d(inputs, 16, 3, padding=1)


def network_with(*blocks):
    stem = nn.Sequential(nn.AvgPool2d(4), conv(3), nn.ReLU())
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    return nn.Sequential(stem, *blocks, head)


class WithMethod(nn.Sequential):
    def __init__(self):
        super().__init__(*network_with(nn.Sequential(conv(), nn.Tanh())))

    def initialize_from_data(self, images):
        self[0][1].weight.data *= 2 + images.mean()


def spectral():
    return network_with(nn.Sequential(nn.utils.parametrizations.spectral_norm(conv()), nn.Tanh()))


def old_spectral():
    return network_with(nn.Sequential(nn.utils.spectral_norm(conv()), nn.Tanh()))


def old_weight_norm():
    return network_with(nn.Sequential(nn.utils.weight_norm(conv()), nn.MaxPool2d(2)))


def patched():
    layer = conv()
    layer.forward = lambda x: functional.conv2d(x, layer.weight, padding=1) * 2 + layer.bias[0]
    return network_with(nn.Sequential(layer, nn.MaxPool2d(2)))


def overwriting():
    in_place = nn.Sequential(nn.LeakyReLU(0.2, inplace=True), conv())
    return network_with(nn.Sequential(conv()), in_place)


def lazy():
    block = nn.Sequential(nn.LazyConv2d(16, 3, 4), nn.LazyBatchNorm2d(), nn.ReLU())
    return nn.Sequential(block, nn.Flatten(), nn.LazyLinear(10))


class Moody(nn.Module):
    """It counts its calls, and draws from Python's generator."""

    def __init__(self):
        super().__init__()
        self.conv, self.calls = conv(), 0

    def forward(self, features):
        if not self.training:
            return self.conv(features)
        self.calls += 1
        return (self.conv(features) * (1 + self.calls % 3) * random.random()).tanh()


def moody():
    return network_with(Moody())


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 10)
        self.blocks = nn.ModuleList([nn.Sequential(conv(), nn.BatchNorm2d(16), nn.ReLU())] * 2)

    def features(self, images):
        features = self.stem(images)
        for block in self.blocks:
            features = features + block(input=features)
        return features.mean((2, 3))

    def forward(self, images):
        return self.head(self.features(images))


class Mapped(Listed):
    def __init__(self):
        super().__init__()
        self.shared = conv()

    def features(self, images):
        both = torch.stack([self.stem(images), self.stem(input=images.flip(2))])
        return super().features(images) + torch.vmap(self.shared)(both).mean((0, 3, 4))


@dataclass
class Output:
    features: torch.Tensor
    logits: torch.Tensor


Pair = namedtuple("Pair", "features logits")
FORMS = {
    "tuple": lambda features, logits: (logits, features),
    "dict": lambda **parts: parts,
    "object": Output,
    "named": Pair,
}


class Telling(Listed):
    def __init__(self, form="tuple"):
        super().__init__()
        self.form = form

    def forward(self, images):
        features = self.features(images)
        return FORMS[self.form](features=features, logits=self.head(features))


class SmallFeatures(Classifier):
    def compute_loss(self, logits, batch):
        output = self.output
        features = (
            output["features"] if isinstance(output, dict) else getattr(output, "features", None)
        )
        features = output[1] if features is None else features
        return super().compute_loss(logits, batch) + features.square().mean()


class Paired(Listed):
    """It needs an even batch, multiplies by a sparse matrix, and takes a gradient of its own."""

    def features(self, images):
        with torch.enable_grad():
            features = super().features(images)
            (slope,) = torch.autograd.grad(features.sum(), self.stem.bias, retain_graph=True)
        mixed = torch.sparse.mm(torch.eye(16).to_sparse(), (features + slope / 100).T).T
        return mixed.reshape(-1, 2, 16).flip(1).flatten(0, 1)
