# @package _global_
# Keller Jordan's airbench, made small.
# Measured: 90.12% with test-time augmentation and 89.04% without (5 seeds), in 98 s, scaled on 2
# cores of AMD EPYC, Zen 3 (AVX2).
defaults:
  - override /model: speednet
  - override /optimizer: muon
  - override /scheduler: linear

model:
  widths: [32, 96, 96]
data:
  batch_size: 192
  val_size: 0
  augment:
    crop_padding: 2
    crop_fill: reflect
    flip: alternating
    resolutions: [16, 20, 24, 28, 28, 32]
optimizer:
  lr: 0.1
  # airbench's rates are for a summed loss, so these are about 0.053 and 0.67 times the batch size.
  biases: {lr: 10.0, weight_decay: 3.8e-5}
  matrices: {lr: 128.0, weight_decay: 3.0e-6}
loss:
  label_smoothing: 0.2
evaluation:
  tta: adaptive
trainer:
  max_epochs: 7
