# Zagoruyko and Komodakis's wide ResNet, with the activation first. Its `depth` is 6n + 4.
name: wrn_preact
_target_: cifar_lab.models.wrn.PreActivationWideResNet
depth: 28
width: 10
dropout: 0.0
