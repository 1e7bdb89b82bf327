# @package _global_
# ResNet-18 as in DeVries and Taylor's paper on cutout, who publish 95.28% without it.
# Not reproduced here.
defaults:
  - wrn_preact
  - override /model: resnet18

data:
  augment: {crop_fill: zeros}
