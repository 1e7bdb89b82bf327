name: speednet
_target_: cifar_lab.models.speednet.SpeedNet
widths: [64, 256, 256]
activation: silu
whitening: true  # false leaves the frozen stem random
