name: layer10_cnn
_target_: cifar_lab.models.plain.Layer10CNN
