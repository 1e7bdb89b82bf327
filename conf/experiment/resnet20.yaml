# @package _global_
# ResNet-20 as in akamaster/pytorch_resnet_cifar10, which publishes 91.73% (He et al.: 91.25%).
# Not reproduced here. That script keeps its best test epoch, and we score the last.
defaults:
  - override /model: resnet20
  - override /optimizer: sgd
  - override /scheduler: multistep

data:
  batch_size: 128
  val_size: 0
optimizer:
  lr: 0.1
  momentum: 0.9
  weight_decay: 1.0e-4
scheduler:
  milestones: [100, 150]
  gamma: 0.1
trainer:
  max_epochs: 200
