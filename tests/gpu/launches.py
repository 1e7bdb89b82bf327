"""Counting what a step would ask of a GPU."""

from tests.probes import Operators


class Launches(Operators):
    """Allocating launches nothing, and a foreach over unequal shapes launches once a tensor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__
        if name.startswith("_foreach") and name.endswith(".List"):
            is_split = any(a.shape != b.shape for a, b in zip(*args[:2], strict=True))
            self.names += [name] * (len(args[0]) - 1) * is_split
        if "empty" in name:
            return operator(*args, **(kwargs or {}))
        return super().__torch_dispatch__(operator, types, args, kwargs)
