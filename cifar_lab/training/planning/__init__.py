"""All that is settled before a run has a directory."""
