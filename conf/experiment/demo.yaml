# @package _global_
# A quick start on synthetic shapes, with nothing to download.
defaults:
  - override /data: shapes

data:
  train_size: 2200
  val_size: 200
  test_size: 500
  batch_size: 40
trainer:
  max_epochs: 3
