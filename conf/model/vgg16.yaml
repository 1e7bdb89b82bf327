name: vgg16
_target_: cifar_lab.models.plain.VGG16
