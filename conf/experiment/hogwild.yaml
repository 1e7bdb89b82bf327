# @package _global_
# The default recipe, with one lock-free worker per core on a model in shared memory.
trainer:
  accelerator: cpu
  strategy: cpu-multiprocess
  devices: auto
