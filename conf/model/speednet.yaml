# airbench's network. `activation` may be gelu, and `pooling` max_plus_mean. Without `whitening`,
# its frozen first layer stays random. `residual=[0,256,512]` gives the last two groups a residual
# pair of convolutions, of those inner widths.
name: speednet
_target_: cifar_lab.models.speednet.SpeedNet
widths: [64, 256, 256]
activation: silu
whitening: true
