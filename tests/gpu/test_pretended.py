"""Each kind of recipe, trained and scored on fake CUDA tensors."""

import json

import pytest
import torch

from tests.helpers import CONVNET, MLP, command

SMALL, NARROW, PLAIN = "model.widths=[8,16,16]", " ".join(CONVNET), " ".join(MLP)
FP16 = "trainer.precision=16-mixed"
SPRINT = f"+experiment=sprint94 {SMALL} trainer.precision=auto"
MIXING = " ".join(
    f"data.augment.{setting}"
    for setting in ("mixup=1", "cutmix=1", "cutout=8", "brightness=0.2", "contrast=0.2")
)
SCALER = ["grad_scaler.<genexpr>"]
# name: (overrides, the precision of its convolutions, who may read a value in an ordinary step)
RECIPES = {
    "default": ("", "float32", []),
    "wrn_amp": (f"+experiment=wrn_amp model.depth=10 model.width=1 {FP16}", "float16", []),
    "gpu94": (f"+experiment=gpu94 {SMALL} trainer.precision=auto", "bfloat16", []),
    "sprint94 within a pass": (f"{SPRINT} data.batch_size=8", "bfloat16", []),
    "sprint94 at the end of a pass": (SPRINT, "bfloat16", ["example_log.exchange"]),
    "fast90 in fp16": (f"+experiment=fast90 {SMALL} {FP16}", "float16", SCALER),
    "clipping in fp16": (f"{PLAIN} trainer.gradient_clip_val=1 {FP16}", None, SCALER),
    "mixing and larger images": (
        f"{PLAIN} {MIXING} data.image_size=40 loss.class_weights=balanced optimizer=adamw",
        None,
        [],
    ),
    "saving memory": (
        f"{NARROW} model.gradient_checkpointing=true trainer.accumulate_grad_batches=2 "
        "model.norm_batch=6 average.decay=0.9 trainer.precision=bf16",
        "bfloat16",
        [],
    ),
    "views and records": (f"{PLAIN} data.views.a.cutmix=1 data.record_examples=true", None, []),
    "a policy": (f"{PLAIN} data.augment.policy=trivial", None, ["per_image.apply_transforms"]),
    "a loss that reads": (
        f"{PLAIN} loss._target_=tests.ideas.loss_that_reads",
        None,
        ["ideas.loss_that_reads"],
    ),
}
WRONG = f"{PLAIN} loss._target_=tests.ideas.loss_with_a_cpu_tensor"


@pytest.mark.slow
@pytest.mark.skipif(
    torch.__version__ < "2.14" or not torch.version.cuda or torch.cuda.device_count() > 0,
    reason="needs torch 2.14 built for CUDA, and no real GPU",
)
def test_no_tensor_is_on_the_wrong_device_and_the_host_waits_only_where_it_must():
    done = command(
        "tests.gpu.pretend", *(recipe[0] for recipe in RECIPES.values()), WRONG, fresh=True
    )
    assert done.returncode == 0, done.stderr
    *outcomes, wrong = json.loads(done.stdout)
    assert "cuda:0" in wrong["error"].splitlines()[-1]
    for (name, (_, dtype, readers)), found in zip(RECIPES.items(), outcomes, strict=True):
        assert not found.get("error"), f"{name}: {found['error']}"
        assert (found["hardware"]["accelerator"], found["steps"]) == ("cuda", 3)
        assert found["test_images"] == found["scored"] == 31
        assert found["readers"] == readers, name
        assert (found["row_reads"], found["compile_steps"] > 0) == (1, True), name
        assert found["dtypes"] == [f"torch.{dtype}"] * bool(dtype), name
