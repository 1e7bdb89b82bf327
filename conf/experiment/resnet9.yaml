# @package _global_
# David Page's DAWNBench recipe, for which he publishes 94.08%. Reproduced in one run.
# His cutout square lies wholly inside the image, and ours may be cut off by its edge.
defaults:
  - override /model: resnet9
  - override /optimizer: sgd
  - override /scheduler: linear

data:
  batch_size: 512
  val_size: 0
  augment: {crop_fill: reflect, cutout: 8}
optimizer:
  lr: 0.4
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
scheduler:
  warmup_epochs: 5  # up to the peak, and then down to zero: a triangle
trainer:
  max_epochs: 24
