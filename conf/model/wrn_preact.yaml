name: wrn_preact
_target_: cifar_lab.models.wrn.PreActivationWideResNet
depth: 28
width: 10
dropout: 0.0
