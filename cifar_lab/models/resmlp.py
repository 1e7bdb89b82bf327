"""A residual perceptron. It has no BatchNorm, so any split of a batch gives it the same update."""

from torch import Tensor, nn

from cifar_lab.models.layers import Residual, require_positive


class ResMLP(nn.Module):
    def __init__(
        self, num_classes: int = 10, width: int = 256, depth: int = 10, image_size: int = 32
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        self.embed = nn.Linear(3 * image_size**2, width)
        self.blocks = nn.Sequential(
            *(
                Residual(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(images.flatten(1))))
