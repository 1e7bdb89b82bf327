"""Fast, exact and honest CIFAR-10 training."""
