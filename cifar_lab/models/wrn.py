"""Wide residual networks, with the activation after or before each convolution."""

from torch import Tensor, nn

from cifar_lab.models.layers import (
    PooledClassifier,
    blocks_per_stage,
    conv3x3,
    dropout_layer,
    require_positive,
    stages,
    with_norm_and_relu,
)


class PostActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, project: bool) -> None:
        super().__init__()
        self.first = with_norm_and_relu(conv3x3(inputs, outputs, stride, bias=True))
        self.second = with_norm_and_relu(conv3x3(outputs, outputs, bias=True))
        self.skip = (
            with_norm_and_relu(nn.Conv2d(inputs, outputs, 1, stride)) if project else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features)) + self.skip(features)


class WideResNet(PooledClassifier):
    def __init__(self, num_classes: int = 10, depth: int = 28, width: int = 10) -> None:
        shapes = _block_shapes(depth, width)
        per_stage = len(shapes) // 3
        blocks: list[nn.Module] = [with_norm_and_relu(conv3x3(3, 16, bias=True))]
        blocks += [
            PostActivationBlock(*shape, project=index % per_stage == 0)
            for index, shape in enumerate(shapes)
        ]
        super().__init__(blocks, 64 * width, num_classes)


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.activate = _activation(inputs)
        self.branch = nn.Sequential(
            with_norm_and_relu(conv3x3(inputs, outputs, stride), dropout_layer(dropout)),
            conv3x3(outputs, outputs),
        )
        self.skip = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else None

    def forward(self, features: Tensor) -> Tensor:
        activated = self.activate(features)
        return self.branch(activated) + (features if self.skip is None else self.skip(activated))


class PreActivationWideResNet(PooledClassifier):
    """Zagoruyko and Komodakis, Wide Residual Networks (2016)."""

    def __init__(
        self, num_classes: int = 10, depth: int = 28, width: int = 10, dropout: float = 0.0
    ) -> None:
        blocks = [PreActivationBlock(*shape, dropout) for shape in _block_shapes(depth, width)]
        super().__init__(
            [conv3x3(3, 16), *blocks, _activation(64 * width)], 64 * width, num_classes
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")


def _activation(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))


def _block_shapes(depth: int, width: int) -> list[tuple[int, int, int]]:
    require_positive(width=width)
    return stages([16 * width, 32 * width, 64 * width], blocks_per_stage(depth, 4), inputs=16)
