name: resnet20
_target_: cifar_lab.models.resnet.CifarResNet
depth: 20
