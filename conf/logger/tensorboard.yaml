name: tensorboard
