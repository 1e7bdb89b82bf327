name: resnet18
_target_: cifar_lab.models.resnet.ResNet18
