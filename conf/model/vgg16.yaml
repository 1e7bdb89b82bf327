# VGG-16 with BatchNorm and one linear layer.
name: vgg16
_target_: cifar_lab.models.plain.VGG16
