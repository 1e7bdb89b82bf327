# airbench's network. `activation` may be gelu, and `pooling` max_plus_mean. Without `whitening`,
# its frozen first layer stays random.
name: speednet
_target_: cifar_lab.models.speednet.SpeedNet
widths: [64, 256, 256]
activation: silu
whitening: true
