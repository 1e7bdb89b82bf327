# A wide ResNet with the activation after each convolution. Its `depth` is 6n + 4.
name: wrn
_target_: cifar_lab.models.wrn.WideResNet
depth: 28
width: 10
