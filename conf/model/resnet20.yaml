# He and others' ResNet for CIFAR, whose `depth` is 6n + 2.
name: resnet20
_target_: cifar_lab.models.resnet.CifarResNet
depth: 20
