# @package _global_
# The quickest to 90% on a CPU: fast90 with a wider end, in fewer steps and more on hard examples.
# Measured: 90.54% with test-time augmentation and 89.08% without (5 seeds), in 71 s, scaled on 2
# cores of AMD EPYC, Zen 3 (AVX2).
defaults:
  - fast90

model:
  widths: [32, 96, 192]
  pooling: max_plus_mean
data:
  augment:
    crop_padding: 1
  hard_examples: {passes: 2, after_epochs: 1}
optimizer:
  matrices: {lr: 800.0, weight_decay: 5.0e-7}
scheduler:
  warmup_epochs: 0.4
loss:
  label_smoothing: 0.09
trainer:
  max_epochs: 4
  amx: true
