# @package _global_
# ResNet-20 in 30 epochs of OneCycle: 90.56% (1 seed), in 60 min on two AMD EPYC cores in fp32
# with trainer.winograd=false.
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
