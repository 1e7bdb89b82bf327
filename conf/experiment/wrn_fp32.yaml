# @package _global_
# layer10's recipe on a wide ResNet, 28-10, in full precision.
defaults:
  - layer10
  - override /model: wrn

trainer:
  precision: 32
