# @package _global_
# A small vision transformer, for a few epochs. It needs far more of them than a CNN to do well.
defaults:
  - override /model: vit
  - override /optimizer: adamw

data:
  augment: {crop_padding: 2, crop_fill: reflect}
optimizer:
  lr: 0.002
  weight_decay: 0.05
  biases: {weight_decay: 0.0}
scheduler:
  pct_start: 0.15
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
