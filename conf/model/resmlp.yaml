# A residual perceptron of `depth` blocks, without BatchNorm.
name: resmlp
_target_: cifar_lab.models.resmlp.ResMLP
depth: 10
width: 256
