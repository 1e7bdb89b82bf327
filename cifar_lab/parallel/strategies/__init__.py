"""The ways to share a run's work between devices."""
