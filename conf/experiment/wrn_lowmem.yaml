# @package _global_
# wrn_fp32 in the least memory. BatchNorm sees micro-batches of 128.
defaults:
  - wrn_fp32

model:
  gradient_checkpointing: true
trainer:
  precision: bf16
  accumulate_grad_batches: 4
