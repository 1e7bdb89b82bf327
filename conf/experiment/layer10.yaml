# @package _global_
# The classic SGD recipe: 100 epochs at batch 512, with crop and flip.
defaults:
  - override /model: layer10_cnn
  - override /optimizer: sgd
  - override /scheduler: multistep

data:
  batch_size: 512
optimizer:
  lr: 0.1  # at batch 128, so 0.4 here
  scale_lr: true
  momentum: 0.9
  weight_decay: 5.0e-4
scheduler:
  warmup_epochs: 1
  milestones: [50, 80]
  gamma: 0.1
trainer:
  max_epochs: 100
