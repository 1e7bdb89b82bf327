"""What each memory setting saves and costs, on wrn 28-2 at batch 128.

python -m benchmarks.memory [--steps N] [--bf16-steps N] [overrides ...]

On hardware without bf16, it is emulated. The bytes are then right, but the time says nothing.
"""

import argparse

from benchmarks.fresh import summary_of

BASE = (
    "model=wrn", "model.width=2", "data.batch_size=128", "data.val_size=0",
    "trainer.precision=32", "trainer.emulate_precision=true",
)  # fmt: skip
BF16 = ("trainer.precision=bf16",)
CHECKPOINTING = ("model.gradient_checkpointing=true",)
MICRO_BATCHES = ("trainer.accumulate_grad_batches=4",)
SETTINGS = {
    "plain fp32": (),
    "checkpointing": CHECKPOINTING,
    "4 micro-batches": MICRO_BATCHES,
    "checkpointing, 4 micro-batches": CHECKPOINTING + MICRO_BATCHES,
    "plain fp32, `keep_memory=false`": ("trainer.keep_memory=false",),
    "checkpointing, `keep_memory=false`": (*CHECKPOINTING, "trainer.keep_memory=false"),
    "bf16": BF16,
    "all three": BF16 + CHECKPOINTING + MICRO_BATCHES,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--bf16-steps", type=int, help="fewer steps, where bf16 is emulated")
    parser.add_argument("--test-batches", type=int, default=8, help="of 128 images")
    parser.add_argument("--rows", type=int, help="only the first so many settings")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    print("| Setting | Activations | Fewer by | Peak memory | Images/s | Steps | Test accuracy |")
    print("|---|---|---|---|---|---|---|")
    plain = None
    for name, overrides in list(SETTINGS.items())[: options.rows]:
        cut = BF16[0] in overrides and options.bf16_steps is not None
        summary = summary_of(
            *BASE,
            *overrides,
            f"trainer.max_steps={options.bf16_steps if cut else options.steps}",
            f"trainer.limit_test_batches={0 if cut else options.test_batches}",
            *options.overrides,
        )
        held, accuracy = summary["activation_bytes"], summary["test_accuracy"]
        plain = plain or held
        print(
            f"| {name} | {held / 1e6:,.1f} MB | {plain / held:.1f}x "
            f"| {summary['peak_memory_bytes'] / 1e6:,.0f} MB | {summary['images_per_second']:.1f} "
            f"| {summary['steps']} | {'not scored' if accuracy is None else f'{accuracy:.1%}'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
