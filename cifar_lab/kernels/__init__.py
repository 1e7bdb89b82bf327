"""Faster fp32 convolutions and BatchNorm for CPUs, as torch operators. See docs/winograd.md."""
