name: resnet9
_target_: cifar_lab.models.resnet.ResNet9
