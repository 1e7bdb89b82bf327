name: wrn
_target_: cifar_lab.models.wrn.WideResNet
depth: 28
width: 10
