"""Settings: their schema, their composition by Hydra, and the Plan that follows from them."""

from cifar_lab.config.schema import Config

__all__ = ["Config"]
