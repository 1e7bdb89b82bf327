"""Finding, reading, ordering and augmenting images."""
