# @package _global_
# WRN-28-10 as in Zagoruyko and Komodakis, Wide Residual Networks, who publish 96.00%.
# Not reproduced here.
defaults:
  - override /model: wrn_preact
  - override /optimizer: sgd
  - override /scheduler: multistep

data:
  batch_size: 128
  val_size: 0
  augment: {crop_fill: reflect}
optimizer:
  lr: 0.1
  momentum: 0.9
  nesterov: true
  weight_decay: 5.0e-4
scheduler:
  milestones: [60, 120, 160]
  gamma: 0.2
trainer:
  max_epochs: 200
