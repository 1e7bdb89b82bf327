"""Augmentation: of whole batches where that is possible, and otherwise image by image."""
