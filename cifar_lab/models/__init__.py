"""Networks as plain `nn.Module`s, and what can be done with any of them."""
