"""From files to batches: reading images, splitting them, ordering them and augmenting them.

`load` makes a `Dataset` with one of the `readers`, `splits` chooses what a run uses of it,
`sampler` orders each epoch, `augment` makes the batches, and `example_log` notes how each image
fared. training/data_module.py joins them.
"""
