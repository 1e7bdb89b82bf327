"""From files to batches: reading images, splitting them, ordering them and augmenting them."""
