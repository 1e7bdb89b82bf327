# @package _global_
# About 95.8% on a CPU: sprint95, wider and with stronger augmentation, for twice the epochs.
# Measured: 95.83% with test-time augmentation and 95.04% without (1 seed), in 5,386 s on 2 cores of
# AMD EPYC, Zen 3 (AVX2).
defaults:
  - sprint95

model:
  widths: [96, 384, 512]
  residual: [96, 384, 512]
data:
  batch_size: 750
  augment:
    crop_padding: 4
    cutout: 12
  hard_examples: {hardest: 0.5}
optimizer:
  biases: {lr: 36.0}
average:
  decay: 0.98
trainer:
  max_epochs: 40
