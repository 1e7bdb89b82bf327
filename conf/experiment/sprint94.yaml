# @package _global_
# The quickest to 94% on a CPU: gpu94's network and schedule, in more and smaller steps.
# Measured: 93.94% with test-time augmentation and 93.31% without (3 seeds), in 283 s on 2 cores of
# Intel Xeon (AVX512, AMX).
defaults:
  - fast90

model:
  widths: [64, 256, 256]
  pooling: max_plus_mean
data:
  batch_size: 500
  augment:
    brightness: 0.14
    contrast: 0.13
    resolutions: [24, 28, 32]
optimizer:
  lr: 0.13
  muon_momentum: 0.655
  momentum: 0.825
  biases: {lr: 28.7, weight_decay: 1.8e-5}
  matrices: {lr: 270.0, weight_decay: 1.9e-6}
scheduler:
  final_factor: 0.03
average:
  decay: 0.93
loss:
  label_smoothing: 0.09
trainer:
  max_epochs: 9
  amx: true
