"""Comparisons and audits for people: on the terminal, as pages, and as files for a paper."""
