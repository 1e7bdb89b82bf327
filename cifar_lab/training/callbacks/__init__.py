"""What cifar_lab's own Trainer adds to a stock one. training/fit.py gives their order."""
