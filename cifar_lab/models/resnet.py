"""The residual networks that CIFAR papers use as baselines."""

from torch import Tensor, nn
from torch.nn import functional

from cifar_lab.models.layers import (
    PooledClassifier,
    Residual,
    blocks_per_stage,
    conv3x3,
    global_max,
    stages,
    with_norm_and_relu,
)


class ZeroPaddingShortcut(nn.Module):
    """Halve the size and double the channels without parameters: He et al.'s option A."""

    def forward(self, features: Tensor) -> Tensor:
        half = features.shape[1] // 2
        return functional.pad(features[:, :, ::2, ::2], (0, 0, 0, 0, half, half))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, project: bool) -> None:
        super().__init__()
        self.branch = with_norm_and_relu(
            conv3x3(inputs, outputs, stride), conv3x3(outputs, outputs), nn.BatchNorm2d(outputs)
        )
        self.skip: nn.Module = nn.Identity()
        if stride > 1 and project:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.skip = nn.Sequential(projection, nn.BatchNorm2d(outputs))
        elif stride > 1:
            self.skip = ZeroPaddingShortcut()

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.branch(features) + self.skip(features), inplace=True)


class CifarResNet(PooledClassifier):
    """He et al., Deep Residual Learning for Image Recognition (2015), section 4.2."""

    def __init__(self, num_classes: int = 10, depth: int = 20) -> None:
        blocks = _basic_blocks([16, 32, 64], blocks_per_stage(depth, 2), project=False)
        super().__init__(blocks, 64, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")


class ResNet18(PooledClassifier):
    """ImageNet's ResNet-18 with a 3x3 stem and no max-pooling."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__(_basic_blocks([64, 128, 256, 512], 2, project=True), 512, num_classes)


def _basic_blocks(widths: list[int], blocks_each: int, project: bool) -> list[nn.Module]:
    shapes = stages(widths, blocks_each, inputs=widths[0])
    stem = with_norm_and_relu(conv3x3(3, widths[0]))
    return [stem, *(BasicBlock(*shape, project) for shape in shapes)]


class ResNet9(nn.Module):
    """David Page's network for DAWNBench."""

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()

        def widen(inputs: int) -> nn.Module:
            return with_norm_and_relu(conv3x3(inputs, 2 * inputs), nn.MaxPool2d(2))

        def residual(width: int) -> nn.Module:
            return Residual(*(with_norm_and_relu(conv3x3(width, width)) for _ in range(2)))

        stem = with_norm_and_relu(conv3x3(3, 64))
        self.blocks = nn.Sequential(
            stem, widen(64), residual(128), widen(128), widen(256), residual(512)
        )
        self.head = nn.Linear(512, num_classes, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(global_max(self.blocks(images))) / 8
