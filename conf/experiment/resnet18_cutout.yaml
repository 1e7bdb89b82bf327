# @package _global_
# ResNet-18 with cutout as in DeVries and Taylor, who publish 96.01%. Not reproduced here.
defaults:
  - resnet18

data:
  augment: {cutout: 16}
