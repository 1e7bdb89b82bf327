import random

import numpy as np
import pytest
from torch.utils.data import DistributedSampler

from cifar_lab.config.hardware.resolve import Hardware
from cifar_lab.config.plan import make_plan
from cifar_lab.config.settings import parse_config
from cifar_lab.data.sampler import StepSampler
from cifar_lab.data.splits import stratified


def plan(images, batch, devices=1, strategy="ddp", seed=0, **trainer):
    data = {"batch_size": batch, "val_size": 1}
    config = parse_config({"seed": seed, "data": data, "trainer": trainer})
    return make_plan(config, Hardware((), devices, 1, strategy, "32-true", 1, ""), images, 1, 1)


def images_by_step(plan, first_step):
    steps = {}
    samplers = [StepSampler(plan, rank, first_step) for rank in range(plan.hardware.processes)]
    assert len({len(sampler) for sampler in samplers}) == 1
    for sampler in samplers:
        for share in sampler:
            if not share.is_idle:
                steps.setdefault(share.step, []).extend(sampler.order()[share.start : share.stop])
    return steps


@pytest.mark.parametrize("case", range(40))
def test_every_split_gives_each_step_the_same_full_batch(case):
    dice = random.Random(case)
    devices, accumulate = dice.randint(1, 4), dice.randint(1, 3)
    batch = devices * accumulate * dice.randint(1, 3)
    images = dice.choice([batch, batch + 1, 10 * batch, 37, 101, 211])
    limits = {
        "max_steps": dice.choice([1, 10, 13, 97]),
        "val_check_interval": dice.choice([None, 3]),
    }
    alone = plan(images, batch, **limits)
    first = dice.randrange(alone.steps)
    epoch_start = first - first % alone.steps_per_epoch
    whole_epoch = images_by_step(alone, epoch_start)
    seen = [image for step in whole_epoch.values() for image in step]
    end = min(alone.steps, epoch_start + images // batch)
    assert list(whole_epoch) == list(range(epoch_start, end))
    assert len(set(seen)) == len(seen) == batch * len(whole_epoch)
    for strategy in ("ddp", "dp", "cpu-multiprocess"):
        split = plan(images, batch, devices, strategy, accumulate_grad_batches=accumulate, **limits)
        assert images_by_step(split, first) == {s: i for s, i in whole_epoch.items() if s >= first}


def test_hogwild_workers_reach_every_pause_together():
    hogwild = plan(70, 10, 3, "cpu-multiprocess", val_check_interval=4)
    for rank in range(3):
        assert [share.done_after for share in StepSampler(hogwild, rank, 0)] == [3, 4, 7]


def test_order_follows_seed_and_epoch_alone():
    def order(seed, step):
        np.random.seed(random.randrange(1000))
        return StepSampler(plan(100, 10, seed=seed), 0, step).order().tolist()

    assert order(0, 0) == order(0, 9) != order(0, 10) != order(1, 0) != order(0, 0)
    assert issubclass(StepSampler, DistributedSampler)


@pytest.mark.parametrize("size", [0, 1, 7, 100, 996])
def test_validation_is_stratified(size):
    labels = np.random.RandomState(size).choice(5, 997, p=[0.5, 0.3, 0.1, 0.09, 0.01])
    held_out = stratified(labels, size)
    assert held_out.sum() == size
    fair = np.bincount(labels) * size / 997
    assert abs(np.bincount(labels[held_out], minlength=5) - fair).max() < 1
