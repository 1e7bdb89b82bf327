# @package _global_
# fast90, wider and longer, aiming at 94%. Untuned: its accuracy and time have not been measured.
defaults:
  - fast90

model:
  widths: [64, 256, 256]
data:
  batch_size: 1000
  augment:
    resolutions: [20, 24, 24, 24, 24, 28, 28, 32, 32]
optimizer:
  lr: 0.2
  biases: {lr: 53.0}
  matrices: {lr: 670.0}
trainer:
  max_epochs: 9
