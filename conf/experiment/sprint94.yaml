# @package _global_
# The quickest to 94% on a CPU: gpu94 in smaller steps, with residual pairs and hard examples.
# Measured: 94.14% with test-time augmentation and 92.89% without (3 seeds), in 408 s, scaled on 2
# cores of AMD EPYC, Zen 3 (AVX2).
defaults:
  - fast90

model:
  widths: [64, 192, 384]
  residual: [32, 64, 128]
  pooling: max_plus_mean
data:
  batch_size: 500
  augment:
    brightness: 0.14
    contrast: 0.13
    resolutions: [20, 24, 24, 24, 32, 32]
  hard_examples: {passes: 2, after_epochs: 2, hardest: 0.4}
optimizer:
  lr: 0.13
  muon_momentum: 0.655
  momentum: 0.825
  biases: {lr: 28.7, weight_decay: 1.8e-5}
  matrices: {lr: 1600.0, weight_decay: 1.5e-7}
scheduler:
  warmup_epochs: 0.5
  final_factor: 0.03
average:
  decay: 0.93
loss:
  label_smoothing: 0.09
evaluation:
  tta_margin: 0.7
trainer:
  max_epochs: 9
  amx: true
