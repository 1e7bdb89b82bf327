import pytest

from cifar_lab.config.hardware.accelerators import CPU, CUDA
from cifar_lab.config.hardware.host import usable_cores
from cifar_lab.config.hardware.resolve import choose_gpus, choose_precision, resolve_hardware
from cifar_lab.config.schema.trainer import TrainerConfig
from cifar_lab.errors import CifarLabError
from tests.helpers import plan_for


@pytest.mark.parametrize(
    ("overrides", "per_epoch", "steps"),
    [
        ("", 7, 35),
        ("trainer.max_steps=10", 7, 10),
        ("trainer.max_steps=100", 7, 35),
        ("trainer.max_steps=100 trainer.max_epochs=-1", 7, 100),
        ("trainer.max_steps=100 trainer.max_epochs=null", 7, 100),
        ("trainer.limit_train_batches=1", 1, 5),
        ("trainer.limit_train_batches=1.0", 7, 35),
        ("trainer.limit_train_batches=0.5 trainer.max_steps=11", 3, 11),
        ("trainer.limit_train_batches=99", 7, 35),
        ("trainer.devices=2 trainer.accumulate_grad_batches=4", 7, 35),
        ("trainer.devices=3 trainer.strategy=cpu-multiprocess", 7, 35),
    ],
)
def test_steps(overrides, per_epoch, steps):
    plan = plan_for(*overrides.split())
    assert (plan.steps_per_epoch, plan.steps) == (per_epoch, steps)


@pytest.mark.parametrize("steps", [2, 7, 35])
def test_the_work_of_a_step_follows_its_resolution(steps):
    plan = plan_for("data.augment.resolutions=[16,25,25,32]", f"trainer.max_steps={steps}")
    each = [plan.work_until(step + 1) - plan.work_until(step) for step in range(steps)]
    assert plan.work_until(0) == 0
    assert each == pytest.approx([plan.resolution(step) ** 1.5 for step in range(steps)])


def test_the_rate_scales_only_when_asked():
    assert plan_for("data.batch_size=512").peak_lr == 0.003
    assert plan_for("+experiment=wrn_amp").peak_lr == pytest.approx(0.4)


def test_default_validation_size():
    assert plan_for("data.val_size=null", images=50_000).val_images == 5000
    assert plan_for("data.val_size=null", images=2000).val_images == 200


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.devices=3 trainer.accumulate_grad_batches=2", "Use 126 or 132"),
        ("data.batch_size=2 trainer.devices=3", "Use 3"),
        ("data.batch_size=1001", "more than the 1,000"),
        ("data.val_size=1000", "data.val_size"),
        ("trainer.max_epochs=-1", "trainer.max_steps"),
        ("average.decay=0.9 trainer.precision=bf16-true trainer.emulate_precision=true", "round"),
        ("trainer.sync_batchnorm=true", "sync_batchnorm needs GPUs"),
        ("trainer.ddp.backend=nccl", "needs GPUs"),
        ("trainer.devices=[0,1]", "trainer.devices=2"),
        ("trainer.strategy=dp trainer.num_nodes=2", "ddp"),
        ("trainer.strategy=cpu-multiprocess trainer.accelerator=gpu", "runs on CPUs"),
        ("optimizer=sgd optimizer.nesterov=true optimizer.momentum=0", "momentum"),
    ],
)
def test_impossible_plans_are_refused(overrides, message):
    with pytest.raises(CifarLabError, match=message):
        plan_for(*overrides.split())


@pytest.mark.parametrize(
    ("devices", "accumulate", "present", "advice"),
    [
        (4, 1, 2, "use trainer.devices=2 trainer.accumulate_grad_batches=2"),
        (4, 2, 3, "use trainer.devices=2 trainer.accumulate_grad_batches=4"),
        (2, 1, 0, "accelerator=cpu trainer.devices=1 trainer.accumulate_grad_batches=2"),
        ([0, 5], 1, 2, "use trainer.devices=2 trainer.accumulate_grad_batches=1"),
    ],
)
def test_too_many_gpus_get_an_equivalent_split(devices, accumulate, present, advice):
    with pytest.raises(CifarLabError, match=advice):
        choose_gpus(TrainerConfig(devices=devices, accumulate_grad_batches=accumulate), present)


@pytest.mark.parametrize(
    ("asked", "on_gpu", "has_bf16", "used", "noticed"),
    [
        ("auto", False, False, "32-true", False),
        ("auto", False, True, "bf16-mixed", False),
        ("auto", True, False, "16-mixed", False),
        ("16-mixed", True, True, "16-mixed", False),
        ("16-mixed", False, True, "bf16-mixed", True),
        ("16-true", False, False, "32-true", True),
        ("bf16", False, False, "32-true", True),
        ("bf16", True, False, "16-mixed", True),
        ("bf16-true", False, True, "bf16-true", False),
        ("32", True, True, "32-true", False),
    ],
)
def test_precision_is_what_the_hardware_does_natively(asked, on_gpu, has_bf16, used, noticed):
    precision, notices = choose_precision(
        TrainerConfig(precision=asked), CUDA if on_gpu else CPU, has_bf16
    )
    assert (precision, bool(notices)) == (used, noticed)


def test_cores_respect_a_quota_and_are_divided(tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text("100000 100000\n")
    assert usable_cores(tmp_path) == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    for devices in (1, 2):
        hardware = resolve_hardware(TrainerConfig(devices=devices, accelerator="cpu"))
        assert hardware.threads == max(1, usable_cores() // devices)
