import json
import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.differences import differences
from cifar_lab.errors import CifarLabError, Interrupted
from tests.helpers import (
    MLP,
    TRUST,
    interrupt,
    largest_gap,
    own,
    plan_for,
    probe,
    resume,
    train,
    weights_of,
)
from tests.training.stock import from_config, stock

# Ten steps an epoch, in passes of 3, 3 and 4; the choosing starts after step 13.
HARD = (
    *MLP, "trainer.precision=64", "data.batch_size=12", "data.hard_examples.passes=3",
    "data.hard_examples.after_epochs=1.2", "data.hard_examples.hardest=0.5",
    "data.augment.flip=alternating", "data.augment.crop_padding=0", "trainer.max_epochs=3",
)  # fmt: skip


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), *HARD)


def test_a_pass_holds_the_highest_losses_and_others_and_flips_by_visit(tmp_path):
    watch = own("trainer.callbacks.losses", "tests.data.watchers.Losses", file=tmp_path / "seen")
    assert train(tmp_path / "run", *HARD, *watch).summary["steps"] == 30
    steps = [json.loads(line) for line in (tmp_path / "seen").read_text().splitlines()]
    everything = {index for indices, _, _ in steps for index in indices}
    assert len(everything) == 127
    for start, stop in ((13, 16), (16, 20), (20, 23), (23, 26), (26, 30)):
        latest = dict.fromkeys(everything, np.inf)
        for indices, losses, _ in steps[:start]:
            latest.update(zip(indices, losses, strict=True))
        chosen = [index for indices, _, _ in steps[start:stop] for index in indices]
        assert len(set(chosen)) == len(chosen) == 12 * (stop - start)
        ranked = sorted(latest, key=latest.get, reverse=True)
        assert set(ranked[: len(chosen) // 2]) < set(chosen) != set(ranked[: len(chosen)])
    assert max(Counter(i for indices, _, _ in steps[:10] for i in indices).values()) == 1

    edges = defaultdict(list)
    for indices, _, sums in steps:
        for index, edge in zip(indices, sums, strict=True):
            edges[index].append(edge)
    assert max(map(len, edges.values())) > 4
    for seen in edges.values():
        assert seen == (seen[:2] * len(seen))[: len(seen)]
        assert len(set(seen)) == min(len(seen), 2)


@pytest.mark.slow
def test_all_ranks_choose_the_same_also_after_a_kill_and_on_other_hardware(tmp_path, plain):
    split = ("trainer.devices=2", "trainer.accumulate_grad_batches=2")
    kill = ("trainer.checkpoint_every_seconds=0", *probe("Signal", steps="[19]", name="SIGKILL"))
    with pytest.raises(CifarLabError, match="killed"):
        train(tmp_path, *HARD, *split, *kill)
    resume(tmp_path, "trainer.devices=3", "trainer.callbacks.Signal._target_=null")
    assert differences(tmp_path, plain.path, tolerance=1e-6) == []


def test_resuming_is_exact_within_a_pass_and_at_its_ends(tmp_path, plain):
    interrupt(tmp_path, *HARD, steps="[13,15,20]")
    for _ in range(2):
        with pytest.raises(Interrupted):
            resume(tmp_path, TRUST)
    assert differences(resume(tmp_path, TRUST).path, plain.path) == []


def test_it_works_under_hogwild_and_in_a_stock_trainer(tmp_path, plain):
    hogwild = train(tmp_path, *HARD, "trainer.devices=2", "trainer.strategy=cpu-multiprocess")
    assert hogwild.metrics["lr"].equals(plain.metrics["lr"])
    state = torch.load(tmp_path / "checkpoints" / "last.ckpt")["ImageDataModule"]["hard_examples"]
    assert (state["fresh"] > 0).all()
    model, data = from_config(*HARD)
    stock(max_epochs=3, precision=64).fit(model, data)
    assert largest_gap(model.state_dict(), weights_of(plain.path)) == 0


def test_a_training_step_that_tells_no_losses_is_refused(tmp_path):
    with pytest.raises(CifarLabError, match="note_logits"):
        train(tmp_path, *HARD, *own("module", "Bare"))


def test_passes_tile_every_epoch():
    dice, base = random.Random(0), plan_for("data.batch_size=10")
    for _ in range(200):
        per_epoch, passes = dice.randint(1, 40), dice.randint(1, 12)
        hard = base.config.data.hard_examples.model_copy(update={"passes": passes})
        data = base.config.data.model_copy(update={"hard_examples": hard})
        config = base.config.model_copy(update={"data": data})
        plan = replace(base, config=config, steps_per_epoch=per_epoch)
        tiles = list(dict.fromkeys(map(plan.pass_of, range(2 * per_epoch))))
        assert [step for tile in tiles for step in tile] == list(range(2 * per_epoch))
        assert len(tiles) == 2 * min(passes, per_epoch)
        assert max(map(len, tiles)) - min(map(len, tiles)) <= 1
