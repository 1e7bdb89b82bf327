# @package _global_
# ResNet-56 as in akamaster/pytorch_resnet_cifar10, which publishes 93.39% (He et al.: 93.03%).
# Not reproduced here.
defaults:
  - resnet20
  - override /model: resnet56
