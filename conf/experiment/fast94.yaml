# @package _global_
# fast90, wider and longer.
# Measured: 94.02% with test-time augmentation and 93.30% without (3 seeds), in 582 s, scaled on 2
# cores of AMD EPYC, Zen 3 (AVX2).
defaults:
  - fast90

model:
  widths: [64, 256, 256]
data:
  batch_size: 500
  augment:
    brightness: 0.14
    contrast: 0.13
    resolutions: [16, 20, 20, 24, 24, 24, 24, 28, 28, 28, 32, 32, 32]
    antialias: true
optimizer:
  lr: 0.085
  muon_momentum: 0.85
  biases: {lr: 26.0}
  matrices: {lr: 335.0}
trainer:
  max_epochs: 13
