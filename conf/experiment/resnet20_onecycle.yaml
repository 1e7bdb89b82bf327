# @package _global_
# ResNet-20 in 30 epochs of OneCycle.
defaults:
  - override /model: resnet20
  - override /optimizer: sgd

optimizer:
  lr: 0.2
  nesterov: true
  weight_decay: 5.0e-4
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 3
