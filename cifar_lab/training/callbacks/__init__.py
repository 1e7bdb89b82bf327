"""What cifar_lab's own Trainer adds to a stock one. docs/architecture.md gives their order."""
