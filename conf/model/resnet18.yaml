# ImageNet's ResNet-18 with a 3 x 3 stem and no max-pooling.
name: resnet18
_target_: cifar_lab.models.resnet.ResNet18
