# @package _global_
# The quickest to 90% on a CPU: fast90 in fewer steps, with more of them on hard examples.
# Measured: 90.61% with test-time augmentation and 89.11% without (5 seeds), in 64 s on 2 cores of
# AMD EPYC (AVX512).
defaults:
  - fast90

model:
  pooling: max_plus_mean
data:
  augment:
    crop_padding: 1
  hard_examples: {passes: 2, after_epochs: 1}
scheduler:
  warmup_epochs: 0.4
loss:
  label_smoothing: 0.09
trainer:
  max_epochs: 5
