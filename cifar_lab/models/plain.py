"""Convolutional networks without skip connections."""

from torch import Tensor, nn

from cifar_lab.models.layers import PooledClassifier, conv3x3, dropout_layer, with_norm_and_relu


class SimpleCNN(nn.Module):
    def __init__(self, num_classes: int = 10, dropout: float = 0.0, image_size: int = 32) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*map(_pooled_block, (3, 32, 64), (32, 64, 128)))
        self.head = nn.Sequential(
            nn.Flatten(),
            nn.Linear(128 * (image_size // 8) ** 2, 512),
            nn.ReLU(inplace=True),
            dropout_layer(dropout),
            nn.Linear(512, 256),
            nn.ReLU(inplace=True),
            nn.Linear(256, num_classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(images))


class Layer10CNN(PooledClassifier):
    def __init__(self, num_classes: int = 10) -> None:
        layers = _plain_stages([(64, 3), (128, 3), (256, 3)], nn.AvgPool2d)
        super().__init__(layers[:-1], 256, num_classes)


class VGG16(PooledClassifier):
    """Simonyan and Zisserman's configuration D, with BatchNorm and one linear layer."""

    def __init__(self, num_classes: int = 10) -> None:
        layers = _plain_stages([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], nn.MaxPool2d)
        super().__init__(layers, 512, num_classes)


def _pooled_block(inputs: int, outputs: int) -> nn.Sequential:
    # ReLU and max-pooling commute, and pooling first leaves ReLU a quarter of the work.
    return nn.Sequential(
        conv3x3(inputs, outputs, bias=True),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
    )


def _plain_stages(
    widths_and_depths: list[tuple[int, int]], pool: type[nn.AvgPool2d | nn.MaxPool2d]
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    inputs = 3
    for width, depth in widths_and_depths:
        for _ in range(depth):
            layers.append(with_norm_and_relu(conv3x3(inputs, width, bias=True)))
            inputs = width
        layers.append(pool(2))
    return layers
