# The default experiment: simple_cnn, Adam and OneCycle for 5 epochs at batch 128, crop and flip.
# Every setting and its default: `python -m cifar_lab.train --cfg job`, or docs/settings.md.
defaults:
  - schema_defaults
  - _self_
  - model: simple_cnn
  - data: cifar10
  - optimizer: adam
  - scheduler: onecycle
  - logger: csv

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-sweep
