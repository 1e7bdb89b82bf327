import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as reference

from cifar_lab.config.schema.data import AugmentConfig, DataConfig
from cifar_lab.data.augment.epoch import AugmentedEpoch, StoredImages
from cifar_lab.data.augment.per_image import build_transforms
from cifar_lab.data.normalization import Normalization, Normalize, measure_normalization

COUNT = 48
IMAGES = torch.randint(256, (COUNT, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
PLANAR = IMAGES.permute(0, 3, 1, 2)
STATISTICS = Normalization([0.5, 0.4, 0.3], [0.2, 0.25, 0.3])
NOTHING = {"crop_padding": 0, "flip": "none"}


def epoch_of(epoch=0, seed=0, order=None, **settings):
    config = DataConfig(batch_size=24, augment=AugmentConfig(**settings))
    order = np.arange(COUNT) if order is None else order
    labels = torch.arange(COUNT)
    stored, per_image = (
        StoredImages(IMAGES, labels, labels, COUNT),
        build_transforms(config.augment),
    )
    return AugmentedEpoch(stored, Normalize(STATISTICS), config, per_image, order, seed, epoch)


def normalized(image):
    return reference.normalize(
        reference.to_dtype(image, scale=True), STATISTICS.mean, STATISTICS.std
    )


def assert_images(epoch, expected, side=32):
    found = epoch.batch(0, COUNT, side).images
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("fill", "mode"), [("zeros", "constant"), ("reflect", "reflect")])
@pytest.mark.parametrize("padding", [0, 2, 4, 16])
def test_crop_flip_and_normalisation_are_torchvisions(fill, mode, padding):
    epoch = epoch_of(crop_padding=padding, crop_fill=fill)
    expected = []
    for image, shift, flip in zip(
        PLANAR, epoch.choices["shift"], epoch.choices["flip"], strict=True
    ):
        padded = reference.pad(image, [padding], padding_mode=mode)
        crop = reference.crop(padded, *(shift + padding).tolist(), 32, 32)
        expected.append(normalized(reference.horizontal_flip(crop) if flip else crop))
    assert_images(epoch, expected)


def test_every_shift_occurs_and_about_half_are_flipped():
    choices = [epoch_of(number).choices for number in range(20)]
    assert torch.cat([c["shift"] for c in choices]).unique().tolist() == list(range(-4, 5))
    assert 0.45 < torch.cat([c["flip"] for c in choices]).float().mean() < 0.55


def test_alternating_flips_follow_the_image():
    order = np.random.RandomState(0).permutation(COUNT)
    first = epoch_of(4, flip="alternating").choices["flip"]
    assert 0 < first.sum() < COUNT
    assert torch.equal(epoch_of(5, order=order, flip="alternating").choices["flip"], ~first[order])


@pytest.mark.parametrize("side", [1, 8, 15])
def test_cutout_is_torchvisions_erase(side):
    epoch, expected = epoch_of(cutout=side, **NOTHING), []
    for image, corner in zip(PLANAR, epoch.choices["cutout"] - side // 2, strict=True):
        start, stop = corner.clamp(min=0), (corner + side).clamp(max=32)
        box = [*start.tolist(), *(stop - start).tolist()]
        expected.append(reference.erase(normalized(image), *box, torch.tensor(0.0)))
    assert_images(epoch, expected)


def test_jitter_is_torchvisions():
    epoch = epoch_of(brightness=0.3, contrast=0.3, **NOTHING)
    factors = zip(
        epoch.choices["brightness"].tolist(), epoch.choices["contrast"].tolist(), strict=True
    )
    expected = [
        normalized(reference.adjust_contrast(reference.adjust_brightness(image / 255, b), c))
        for image, (b, c) in zip(PLANAR, factors, strict=True)
    ]
    assert_images(epoch, expected)


@pytest.mark.parametrize("antialias", [False, True])
def test_resizing_is_torchvisions(antialias):
    expected = [reference.resize(normalized(image), [24], antialias=antialias) for image in PLANAR]
    assert_images(epoch_of(antialias=antialias, **NOTHING), expected, side=24)


@pytest.mark.parametrize(
    ("name", "kind"), [("trivial", v2.TrivialAugmentWide), ("rand", v2.RandAugment)]
)
def test_policies_are_torchvisions(name, kind):
    epoch, expected = epoch_of(policy=name, **NOTHING), []
    for image, seed in zip(PLANAR, epoch.choices["policy"].tolist(), strict=True):
        torch.manual_seed(seed)
        expected.append(normalized(kind()(image.contiguous())))
    assert_images(epoch, expected)


@pytest.mark.parametrize("mixer", ["mixup", "cutmix"])
def test_a_mixed_label_weighs_what_the_image_holds_of_its_partner(mixer):
    mixed = epoch_of(**{mixer: 1.0}, **NOTHING).batch(24, 48)
    partner_labels = torch.arange(47, 23, -1)
    weights = mixed.probabilities[range(24), partner_labels]
    torch.testing.assert_close(mixed.probabilities[range(24), mixed.labels], 1 - weights)
    torch.testing.assert_close(mixed.probabilities.sum(1), torch.ones(24))
    own, partners = normalized(PLANAR[mixed.labels]), normalized(PLANAR[partner_labels])
    shares = ((mixed.images - own) / (partners - own)).mean(1).nan_to_num(0, 0, 0)
    torch.testing.assert_close(shares.mean((1, 2)), weights, atol=0.02, rtol=0)
    assert (shares.std((1, 2)).mean() > 0.1) == (mixer == "cutmix")


def test_an_image_depends_on_seed_epoch_and_position_alone():
    everything = {"cutout": 8, "brightness": 0.2, "contrast": 0.2, "policy": "trivial"}
    everything |= {"mixup": 0.5, "cutmix": 1.0}
    torch.manual_seed(1)
    whole = epoch_of(3, **everything).batch(24, 48, 28)
    torch.manual_seed(2)
    parts = [epoch_of(3, **everything).batch(start, start + 6, 28) for start in range(24, 48, 6)]
    for expected, *pieces in zip(whole, *parts, strict=True):
        assert torch.equal(torch.cat(pieces), expected)
    for other in (epoch_of(4, **everything), epoch_of(3, seed=1, **everything)):
        assert not torch.equal(other.batch(24, 48, 28).images, whole.images)


def test_normalisation_is_measured_given_or_off():
    pixels = IMAGES.numpy()
    measured = measure_normalization(DataConfig(), pixels)
    assert measured.mean == pytest.approx((pixels / 255).mean((0, 1, 2)), abs=1e-6)
    assert measured.std == pytest.approx((pixels / 255).std((0, 1, 2)), abs=1e-6)
    assert measure_normalization(DataConfig(mean=[0.5] * 3), pixels).mean == [0.5] * 3
    assert measure_normalization(DataConfig(normalize=False), pixels).std == [1.0] * 3


def test_each_of_several_transforms_gets_uint8():
    dim = {"_target_": "tests.ideas.dim"}
    found = epoch_of(transforms={"a": dim, "b": dim}, **NOTHING).batch(0, COUNT).images
    torch.testing.assert_close(found, normalized(PLANAR / 255 / 4), atol=1 / 255 / 0.2, rtol=0)
