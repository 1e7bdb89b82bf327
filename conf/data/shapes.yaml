# Generated, synthetic images. Scores on them say nothing about CIFAR-10.
name: shapes
