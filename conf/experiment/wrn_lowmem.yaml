# @package _global_
# wrn_fp32 in less memory, by checkpointing, bf16 and micro-batches of 128.
defaults:
  - wrn_fp32

model:
  gradient_checkpointing: true
trainer:
  precision: bf16
  accumulate_grad_batches: 4
