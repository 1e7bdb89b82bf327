# Any `architecture` of timm's, by default with its published weights. It needs the extra `timm`.
name: timm
_target_: cifar_lab.models.pretrained.timm_network
architecture: resnet18.a1_in1k
pretrained: true
