# @package _global_
# The quickest to 95% on a CPU: sprint94, wider and with cutout, for twice the epochs.
# Measured: 95.11% with test-time augmentation and 94.47% without (2 seeds), in 1,783 s, scaled on 2
# cores of AMD EPYC, Zen 3 (AVX2).
defaults:
  - fast90

model:
  widths: [96, 256, 384]
  residual: [96, 256, 384]
  pooling: max_plus_mean
data:
  batch_size: 500
  augment:
    brightness: 0.14
    contrast: 0.13
    cutout: 6
    resolutions: [20, 24, 24, 24, 32, 32]
  hard_examples: {passes: 2, after_epochs: 3, hardest: 0.4}
optimizer:
  lr: 0.1
  muon_momentum: 0.655
  momentum: 0.825
  biases: {lr: 28.7, weight_decay: 1.8e-5}
  matrices: {lr: 1600.0, weight_decay: 1.5e-7}
scheduler:
  warmup_epochs: 0.5
  final_factor: 0.03
average:
  decay: 0.97
loss:
  label_smoothing: 0.2
evaluation:
  tta_margin: 0.7
trainer:
  max_epochs: 19
  amx: true
