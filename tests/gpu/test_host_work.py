"""A GPU with a small network waits for the host, at each operator and each value that it reads."""

import json

from tests.helpers import own, train

# Half precision takes the GPU's path through Muon. The widths do not change the operators.
AS_ON_A_GPU = (
    "+experiment=gpu94", "model.widths=[8,16,16]", "data.batch_size=4", "trainer.max_steps=12",
    "trainer.precision=bf16", "trainer.emulate_precision=true", "trainer.log_every_n_steps=6",
    "trainer.limit_val_batches=0", "trainer.limit_test_batches=0",
)  # fmt: skip
HOST_READ = "_local_scalar_dense.default"


def operators_of_step(folder, step):
    file = folder / "operators.json"
    counter = own("trainer.callbacks.count", "tests.gpu.launches.Launches", step=step, file=file)
    train(folder / "run", *AS_ON_A_GPU, *counter)
    return json.loads(file.read_text())


def test_a_step_of_gpu94_has_few_operators_from_the_images_to_the_average(tmp_path):
    names = operators_of_step(tmp_path, 2)
    stages = ("index_select", "upsample", "convolution_backward", "baddbmm", "_foreach_lerp")
    assert all(any(name.startswith(stage) for name in names) for stage in stages)
    assert len(names) <= 200
    assert HOST_READ not in names


def test_a_row_reads_no_value_by_itself(tmp_path):
    assert HOST_READ not in operators_of_step(tmp_path, 6)
