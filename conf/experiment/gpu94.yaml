# @package _global_
# The record method for one GPU, after airbench, Hiverge and Fulcrum: few, large steps.
# Measured: 93.95% with test-time augmentation and 93.14% without (1 seed), in 446 s, scaled on 2
# cores of AMD EPYC, Zen 3 (AVX2).
defaults:
  - fast90

model:
  widths: [64, 256, 256]
data:
  batch_size: 1536
  augment:
    brightness: 0.14
    contrast: 0.13
    resolutions: [24, 28, 32]
optimizer:
  lr: 0.2255
  muon_momentum: 0.655
  momentum: 0.825
  # The published rates are for a summed loss, so these are 0.0573 and 0.5415 times the batch size.
  biases: {lr: 88.0, weight_decay: 1.8e-5}
  matrices: {lr: 832.0, weight_decay: 1.9e-6}
scheduler:
  final_factor: 0.03
average:
  decay: 0.8
loss:
  label_smoothing: 0.09
evaluation:
  # Batches of one shape, which cuDNN tunes once. Adaptive views would make a new shape of each.
  batch_size: 2000
  tta: six
trainer:
  max_epochs: 9
  compile: auto
  log_every_n_steps: 32
