"""Training. run.py tells the whole story, and fit.py what each rank does."""
