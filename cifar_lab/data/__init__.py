"""From files to batches: reading images, splitting them, ordering them and augmenting them.

`load` makes a `Dataset` with one of the `readers`, `splits` chooses what a run uses of it,
`sampler` orders each epoch, and `augment` makes the batches. training/data_module.py joins them.
"""
