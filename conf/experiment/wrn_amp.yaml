# @package _global_
# wrn_fp32 in mixed precision: fp16 with a scaler on a GPU, and what is native on a CPU.
defaults:
  - wrn_fp32

trainer:
  precision: 16-mixed
