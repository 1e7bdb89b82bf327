"""A user's script, which Lightning's own launcher runs again for the second rank."""

import sys
from pathlib import Path

import torch

from cifar_lab import ImageDataModule
from tests.helpers import MLP
from tests.ideas import Tutorial
from tests.training.stock import SHAPES, from_config, stock

if __name__ == "__main__":
    for name, (model, data) in {
        "ours": from_config(*MLP, "average.decay=0.5", "optimizer=sgd", "optimizer.lr=0.01"),
        # 23 images in batches of 11 would leave the second rank an empty one.
        "theirs": (Tutorial(), ImageDataModule("shapes", eval_batch_size=11, **SHAPES)),
    }.items():
        trainer = stock(max_epochs=2, devices=2, strategy="ddp")
        trainer.fit(model, data)
        result = (model.state_dict(), dict(trainer.callback_metrics))
        if trainer.is_global_zero:
            torch.save(result, Path(sys.argv[1], name))
