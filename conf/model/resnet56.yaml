# The same as resnet20, but deeper.
name: resnet56
_target_: cifar_lab.models.resnet.CifarResNet
depth: 56
