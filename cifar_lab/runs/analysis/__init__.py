"""From many runs to an answer: a table, groups of repeats, and differences with intervals."""
