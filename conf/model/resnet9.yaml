# David Page's network for DAWNBench.
name: resnet9
_target_: cifar_lab.models.resnet.ResNet9
