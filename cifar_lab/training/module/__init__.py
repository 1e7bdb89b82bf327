"""The Classifier, and what it is built from."""
