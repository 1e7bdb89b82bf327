"""Faster fp32 3x3 convolutions for x86 CPUs, by Winograd's method. docs/winograd.md explains."""
