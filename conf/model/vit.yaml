# A small vision transformer on squares of `patch` pixels.
name: vit
_target_: cifar_lab.models.vit.VisionTransformer
patch: 4
width: 128
depth: 4
heads: 4
