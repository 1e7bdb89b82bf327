"""Networks as plain `nn.Module`s, and what can be done with any of them."""

BUILT_IN_PREFIX = f"{__name__}."
