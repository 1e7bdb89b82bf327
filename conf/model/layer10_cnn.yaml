# Nine convolutions in three stages, and a linear layer.
name: layer10_cnn
_target_: cifar_lab.models.plain.Layer10CNN
