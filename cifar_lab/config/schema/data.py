"""The settings under `data`."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from cifar_lab.config.schema.fields import (
    BelowOne,
    Component,
    Count,
    CountOrZero,
    File,
    Fraction,
    Name,
    NonNegative,
    Portion,
    Positive,
    Section,
    Text,
)

SIDE, MAX_SIDE = 32, 512
AUGMENT, VIEWS = "data.augment", "data.views."
Side = Annotated[int, Field(ge=8, le=MAX_SIDE)]


class AugmentConfig(Section):
    crop_padding: Annotated[int, Field(ge=0, le=MAX_SIDE // 2)] = 4
    """Pixels of padding before a random crop, up to half the image; 0 for no crop."""
    crop_fill: Literal["zeros", "reflect"] = "zeros"
    """What the padding holds."""
    flip: Literal["none", "random", "alternating"] = "random"
    """Horizontal flips; `alternating` mirrors each image in every other epoch."""
    cutout: Annotated[int, Field(ge=0, le=MAX_SIDE)] = 0
    """Side in pixels of a square that is set to the mean colour; 0 for none."""
    brightness: BelowOne = 0.0
    """Scale the brightness by a factor within 1 +/- this."""
    contrast: BelowOne = 0.0
    """Scale the contrast by a factor within 1 +/- this."""
    policy: Literal["none", "trivial", "rand"] = "none"
    """torchvision's TrivialAugmentWide or RandAugment."""
    mixup: NonNegative = 0.0
    """Alpha of mixup's Beta distribution; 0 for none."""
    cutmix: NonNegative = 0.0
    """Alpha of CutMix's Beta distribution; 0 for none. With both, each image gets one of them."""
    resolutions: Annotated[list[Side], Field(min_length=1)] = [SIDE]
    """Sizes, for equal shares of the steps. If the largest is 32, they scale to `image_size`."""
    antialias: bool = False
    """Smooth the images as `resolutions` shrinks them."""
    transforms: dict[Name, Component] = {}
    """Transforms of one image by a name of your choice, each with a `_target_`, in this order."""


class HardExamplesConfig(Section):
    passes: Annotated[int, Field(ge=1, le=100)] = 1
    """With N above 1, an epoch is N passes, each over 1/N of the images, chosen by their loss."""
    after_epochs: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    """Epochs, whole or not, that take all images alike before the choosing starts."""
    hardest: Fraction = 0.67
    """The share of a pass that goes to the highest losses. The rest is drawn from the others."""


class DownloadConfig(Section):
    enabled: bool = True
    """Fetch the data when `data.root` holds no copy."""
    mirrors: list[Annotated[str, StringConstraints(pattern=r"^https?://\S+$")]] = []
    """http(s) addresses of the archive, tried in order. `data=cifar10` sets its own."""
    file: Annotated[str, StringConstraints(pattern=r"^cifar[\w.-]*\.tar\.gz$")] = (
        "cifar-10-python.tar.gz"
    )
    """The name under which the archive is kept."""
    md5: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")] | None = None
    """The archive's checksum, 32 hexadecimal digits."""
    timeout_seconds: Positive = 8.0
    """How long a host may stay silent."""


class DataConfig(Section):
    name: Literal["cifar10", "cifar100", "folder", "shapes"] = "cifar10"
    """The data set; choose it with `data=`."""
    root: Text | None = None
    """A folder or archive; null for `$CIFAR_LAB_DATA`, else cifar_lab's cache folder."""
    batch_size: Count = 128
    """Images per optimizer step. Devices and accumulation split it."""
    image_size: Side = SIDE
    """The side in pixels that images are brought to, from 8 to 512."""
    resize: Literal["crop", "squash", "pad"] = "crop"
    """How an image becomes square: cut to its centre, stretched, or padded."""
    letter_case: Literal["keep", "ignore"] | None = None
    """Whether `A` and `a` in a table are two classes. Unset, such a table is refused."""
    allow_seen: bool = False
    """Validate or test on images that the starting weights or a teacher were trained on."""
    rules: Literal[2, 3] = 3
    """The format whose rules read and split the images. A stored run keeps its own."""
    val_size: CountOrZero | None = None
    """Training images held out for validation; 0 for none, null for a tenth, up to 5,000."""
    normalize: bool = True
    """Subtract each channel's mean and divide by its deviation; otherwise pixels are 0 to 1."""
    mean: Annotated[list[Fraction], Field(min_length=3, max_length=3)] | None = None
    """Three channel means, from 0 to 1; null measures them on the training images."""
    std: Annotated[list[Positive], Field(min_length=3, max_length=3)] | None = None
    """Three channel deviations; null measures them on the training images."""
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share that becomes the test set, where the data has none."""
    skip_unreadable: bool = False
    """Leave out the image files that cannot be read, and name them."""
    subset: Portion | Count | File | None = None
    """The training images to use: a stratified fraction or count, or a file of indices."""
    labels: File | None = None
    """A file of labels that replace those of the training images."""
    label_noise: Fraction = 0.0
    """The share of training labels that are changed to another class at random."""
    imbalance: Annotated[float, Field(ge=1, le=1e6)] = 1.0
    """Cut the classes to a long tail, with this ratio of the first to the last."""
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Cross-validate in this many stratified folds, in place of `val_size`."""
    fold: CountOrZero = 0
    """The fold to validate on, from 0."""
    split_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the subset, the validation images, the folds, the long tail and the noise."""
    train_size: Annotated[int, Field(ge=10, le=900_000)] = 4000
    """Training images that `data=shapes` generates."""
    test_size: Annotated[int, Field(ge=1, le=100_000)] = 1000
    """Test images that `data=shapes` generates."""
    record_examples: bool = False
    """Keep each training image's loss and correctness in each epoch, as `Run.examples`."""
    views: dict[Name, AugmentConfig] = {}
    """Further augmentations of the same images, by name, each with the keys of `data.augment`."""
    augment: AugmentConfig = AugmentConfig()
    hard_examples: HardExamplesConfig = HardExamplesConfig()
    download: DownloadConfig = DownloadConfig()

    @property
    def augmentations(self) -> dict[str, AugmentConfig]:
        """By their setting: that of `batch.images`, and then each view's."""
        return {AUGMENT: self.augment} | {VIEWS + name: view for name, view in self.views.items()}

    @property
    def sides(self) -> list[int]:
        return self.sides_of(self.augment)

    def sides_of(self, augment: AugmentConfig) -> list[int]:
        """The sizes of the training images. A recipe for 32 px is scaled to `image_size`."""
        sizes = augment.resolutions
        return [round(s * self.image_size / SIDE) for s in sizes] if max(sizes) == SIDE else sizes


class OwnDataConfig(DataConfig, Component):
    model_config = Component.model_config

    name: str  # type: ignore[assignment]
