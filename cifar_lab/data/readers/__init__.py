"""The layouts in which people keep images, and the download."""
