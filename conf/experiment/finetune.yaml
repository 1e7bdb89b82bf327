# @package _global_
# timm's ResNet-18, fine-tuned at 128 px. It uses outside data: its weights come from ImageNet.
defaults:
  - override /model: timm
  - override /optimizer: adamw

data:
  image_size: 128
  batch_size: 32
  augment: {crop_padding: 8, crop_fill: reflect}
optimizer:
  lr: 0.001
  weight_decay: 0.05
scheduler:
  pct_start: 0.15
trainer:
  max_epochs: 3
