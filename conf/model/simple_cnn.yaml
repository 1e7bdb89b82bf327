# The default: three convolutions and three linear layers.
name: simple_cnn
_target_: cifar_lab.models.plain.SimpleCNN
dropout: 0.0
