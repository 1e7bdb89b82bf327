"""What this machine has, and what the hardware settings come to on it."""
