"""Using a trained model: scoring it, labelling images with it, and exporting it."""
