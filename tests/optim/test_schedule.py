import random

import pytest
import torch
from torch.optim import lr_scheduler

from cifar_lab.config.schema.optim import SchedulerConfig
from cifar_lab.optim.schedule import Schedule

TOTALS = [1, 2, 3, 7, 10, 13, 97, 351, 1009]


def factors(total, per_epoch=1, **settings):
    schedule = Schedule(SchedulerConfig(**settings), total, per_epoch)
    return [schedule.factor(step) for step in range(total)]


def torch_trace(make, total, key="lr"):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0, momentum=0.9)
    scheduler, values = make(optimizer), []
    for step in range(total):
        values.append(optimizer.param_groups[0][key])
        if step < total - 1:
            optimizer.step()
            scheduler.step()
    return values


@pytest.mark.parametrize("total", TOTALS)
def test_onecycle_agrees_with_torch(total):
    dice = random.Random(total)
    for shape in ("cos", "linear"):
        settings = {
            "pct_start": dice.uniform(0.05, 0.95),
            "div_factor": dice.uniform(2, 50),
            "final_div_factor": dice.uniform(10, 1e4),
            "anneal_strategy": shape,
        }

        def make(optimizer, settings=settings):
            return lr_scheduler.OneCycleLR(optimizer, 1.0, total, **settings)

        assert factors(total, **settings) == pytest.approx(torch_trace(make, total), rel=1e-9)
        cycling = Schedule(SchedulerConfig(cycle_momentum=True, **settings), total, 1)
        momenta = [cycling.momentum(step) for step in range(total)]
        assert momenta == pytest.approx(torch_trace(make, total, "momentum"))


@pytest.mark.parametrize(("total", "start"), [(10, 0.1), (1, 1.0), (5, 0.2)])
def test_onecycle_starts_at_its_peak_where_torch_divides_by_zero(total, start):
    assert factors(total, pct_start=start)[0] == 1.0


def test_momentum_is_left_alone_by_default():
    assert Schedule(SchedulerConfig(), 10, 1).momentum(3) is None


@pytest.mark.parametrize("per_epoch", [1, 7, 13])
def test_multistep_agrees_with_torch(per_epoch):
    total, marks = 10 * per_epoch, [5 * per_epoch, 8 * per_epoch]
    expected = torch_trace(lambda o: lr_scheduler.MultiStepLR(o, marks, 0.1), total)
    assert factors(total, per_epoch, name="multistep") == pytest.approx(expected)
    assert factors(total, per_epoch, name="multistep", milestones=[5, 8]) == pytest.approx(expected)


@pytest.mark.parametrize("total", TOTALS[1:])
def test_cosine_and_linear_agree_with_torch_and_end_on_the_last_step(total):
    cosine = torch_trace(lambda o: lr_scheduler.CosineAnnealingLR(o, total - 1, 0.1), total)
    linear = torch_trace(lambda o: lr_scheduler.LinearLR(o, 1.0, 0.1, total - 1), total)
    assert factors(total, name="cosine", final_factor=0.1) == pytest.approx(cosine)
    assert factors(total, name="linear", final_factor=0.1) == pytest.approx(linear)
    assert cosine[-1] == pytest.approx(0.1)


@pytest.mark.parametrize("name", ["multistep", "cosine", "linear", "constant"])
@pytest.mark.parametrize("total", TOTALS)
def test_warm_up_rises_in_a_line_and_then_nothing_rises(name, total):
    warmup = random.Random(total).randint(1, max(total // 3, 1))
    values = factors(total, name=name, warmup_steps=warmup)
    assert values[:warmup] == pytest.approx([(n + 1) / warmup for n in range(warmup)])
    assert values[warmup - 1 :] == sorted(values[warmup - 1 :], reverse=True)
    if name in ("cosine", "linear") and total > 1:
        assert values[-1] == pytest.approx(0)


def test_warm_up_in_epochs():
    assert factors(5, 8, name="constant", warmup_epochs=0.5) == [0.25, 0.5, 0.75, 1, 1]
