"""The network that a run starts with: from the seed, published weights or `init_from`."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from cifar_lab.config.schema import Config
from cifar_lab.config.schema.data import DataConfig
from cifar_lab.data.normalization import Normalization
from cifar_lab.data.randomness import keeping_random_states
from cifar_lab.data.readers.class_names import match_classes
from cifar_lab.errors import CifarLabError, explaining_memory_errors
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.models.masks import apply_masks, masks_in, match_masks, sparsity, with_computed
from cifar_lab.models.surgery import freeze
from cifar_lab.runs.checkpoints import WeightsFile, read_weights
from cifar_lab.runs.model import plain_network
from cifar_lab.text import plural

_NAMES_SHOWN = 6
_OF_OPACUS = ("GradSampleModule", "DPOptimizer")


@dataclass(frozen=True)
class StartingNetwork:
    network: nn.Module
    normalization: Normalization | None = None
    """That with which the weights were trained, where it is known."""
    notices: tuple[str, ...] = ()
    is_trained: bool = False
    underlying: dict[str, Tensor] = field(default_factory=dict)
    """Of the parametrizations whose results were loaded, for a module that registers them again."""
    has_same_module: bool = False
    """Whether `module` has the settings that it had where the weights come from."""

    def restore_parametrizations(self, network: nn.Module) -> None:
        """A buffer may hold a setting, such as a number of bits, which a new module must keep."""
        buffers = network.named_buffers() if self.has_same_module else ()
        for name, tensor in (*network.named_parameters(), *buffers):
            if name in self.underlying and self.underlying[name].shape == tensor.shape:
                tensor.data.copy_(self.underlying[name])

    def normalization_for(self, config: DataConfig, measured: Normalization) -> Normalization:
        """What the user has set comes first."""
        if self.normalization is None or not config.normalize:
            return measured
        known = self.normalization
        return Normalization(config.mean or known.mean, config.std or known.std)


def new_network(config: Config, num_classes: int, fetch: bool = False) -> nn.Module:
    """The seed's initial network, the same in every process. `fetch` gets any published weights."""
    model, network = config.model, plain_network(config, num_classes, fetch)
    refuse_opacus(*network.modules())
    freeze(network, model.freeze)
    if model.gradient_checkpointing:
        with explaining_sizes(config, images := noise_images(config, 2)):
            blocks = enable_checkpointing(network, images)
        if not blocks:
            raise CifarLabError(
                f"model.gradient_checkpointing found no blocks in {model.target}. Keep them in an "
                "nn.Sequential or ModuleList, each a module with layers inside, that does not "
                "change its input in place."
            )
    return network


def refuse_opacus(*parts: object) -> None:
    for kind in (kind for part in parts for kind in type(part).__mro__):
        if kind.__module__.startswith("opacus.") and kind.__name__.endswith(_OF_OPACUS):
            raise CifarLabError(
                f"cifar_lab cannot train with Opacus's {kind.__name__}. Its guarantee needs "
                "Poisson sampling and secret noise, and here batches and noise follow from the "
                "seed. Train it in a loop of your own, and score it with init_from=FILE "
                "trainer.max_steps=0."
            )


def starting_network(config: Config, classes: tuple[str, ...]) -> StartingNetwork:
    network = new_network(config, len(classes), fetch=not config.init_from)
    published = getattr(network, "pretrained_cfg", {})  # timm's
    is_fetched = bool(config.model.arguments.get("pretrained"))
    start = StartingNetwork(network)
    if (is_fetched or config.init_from) and {"mean", "std"} <= set(published):
        normalization = Normalization(list(published["mean"]), list(published["std"]))
        start = StartingNetwork(network, normalization, is_trained=True)
    if not config.init_from:
        return start
    file = read_weights(config.init_from)
    start = replace(start, notices=tuple(_load(network, file, config, classes)), is_trained=True)
    is_same = file.record.get("config", {}).get("module") == config.module.node
    start = replace(start, underlying=_underlying(network, file), has_same_module=is_same)
    if saved := file.record.get("normalization"):
        taken = "Images are normalised as they were for that run, unless you set data.mean and std."
        notices = (*start.notices, taken) if config.data.normalize else start.notices
        return replace(start, normalization=Normalization(**saved), notices=notices)
    if start.normalization is None and config.data.normalize and not config.data.std:
        doubt = (
            "The file does not say how it normalised images. If you know, set data.mean and std."
        )
        return replace(start, notices=(*start.notices, doubt))
    return start


def noise_images(config: Config, count: int, side: int | None = None) -> Tensor:
    side = side or config.data.image_size
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(0))


def takes_channels_last(network: nn.Module, config: Config) -> bool:
    """One that calls `view` does not. This changes the network, so give it a spare one."""
    images = noise_images(config, 2).contiguous(memory_format=torch.channels_last)
    try:
        with torch.no_grad(), keeping_random_states():
            network.to(memory_format=torch.channels_last)(images)
    except RuntimeError:
        return False
    return True


@contextmanager
def explaining_sizes(config: Config, images: Tensor) -> Iterator[None]:
    count, _, side, _ = images.shape
    try:
        with explaining_memory_errors():
            yield
    except (RuntimeError, ValueError, AssertionError) as error:
        remedy = "Set data.image_size to the size that it needs"
        if side != config.data.image_size:
            written = config.data.augment.resolutions[config.data.sides.index(side)]
            remedy = f"Remove {written} from data.augment.resolutions"
        elif count == 1:
            remedy += ", or use a larger micro-batch and model.norm_batch"
        raise CifarLabError(
            f"{config.model.target} cannot take {count} x 3 x {side} x {side} images: "
            f"{str(error).rstrip('.')}. {remedy}."
        ) from error


def _load(
    network: nn.Module, file: WeightsFile, config: Config, classes: tuple[str, ...]
) -> Iterator[str]:
    """Load, and say what was loaded."""
    place, given, unused = _match_with_masks(network, file)
    own = network.state_dict()
    differing = {key for key in own if key not in given or given[key].shape != own[key].shape}
    old_classes = file.record.get("data", {}).get("classes", classes)
    order, head = match_classes(classes, old_classes), list[str]()
    is_permuted = order != list(range(len(old_classes)))
    if differing or is_permuted:
        match_masks(spare := new_network(config, len(classes) + 1), own)
        wider = spare.state_dict()
        head = [key for key in own if key in wider and wider[key].shape != own[key].shape]
        are_same = len(order) == len(old_classes) == len({*order} - {None})
        if are_same and differing.isdisjoint(head):
            moved = {key: _in_order(given[key], wider[key].shape, order) for key in head}
            if not is_permuted or all(tensor is not None for tensor in moved.values()):
                given, head = given | {k: v for k, v in moved.items() if v is not None}, []
    # Files from before torch 0.4.1 lack these counters, which only a cumulative average reads.
    lacking = [k for k in own if k in differing - {*head} and not k.endswith("num_batches_tracked")]
    taken = {key: given[key] for key in own if key not in (*differing, *head)}
    source = f"{file.path} (its {place})" if place else str(file.path)
    causes = _some([_mismatch(key, own, given) for key in lacking])
    if not taken or (lacking and not config.init_partial):
        raise CifarLabError(
            f"The weights in {source} do not fit this model: {causes}. "
            + (f"It has {_some(unused)}, which the model has not. " if unused else "")
            + "Choose the model that they are for"
            + (f", or set init_partial=true to load the {len(taken)} that fit." if taken else ".")
        )
    if head and config.trainer.max_steps == 0 and not config.init_partial:
        raise CifarLabError(
            f"{source} has no head for these {len(classes)} classes, so trainer.max_steps=0 would "
            f"score a random one: {_some(head)}. Choose the data and the model that it is for, "
            "or train the head."
        )
    network.load_state_dict(own | taken)
    apply_masks(network)
    yield f"init_from loaded {len(taken)} of {plural(len(own), 'tensor')} from {source}."
    if next(masks_in(network), None):
        yield f"{sparsity(network) or 0:.1%} of the weights are zero, and their masks stay on."
    if head:
        why = "The classes differ" if given.keys() & head else "The file has no head by this name"
        yield f"{why}, so the head is new: {_some(head)}."
    elif is_permuted:
        yield "The classes have another order there, so the head's outputs are matched by name."
    if lacking:
        yield f"These start afresh: {causes}."
    if counters := len(differing - {*head, *lacking}):
        yield f"The file lacks BatchNorm's {plural(counters, 'counter')} of batches, set to 0 here."
    if unused:
        yield f"These of the file's tensors have no place in the model: {_some(unused)}."


def _match_with_masks(
    network: nn.Module, file: WeightsFile
) -> tuple[str, dict[str, Tensor], list[str]]:
    """The network takes on the file's masks, and keeps its own where the file has none."""
    own, pruned = network.state_dict(), [key for key, _, _ in masks_in(network)]
    if file.computed:
        state = with_computed(file.state_dicts[""], file.computed, [*own, *pruned])
        file = replace(file, state_dicts={"": state})
    masked = [f"{key}_{part}" for key in own for part in ("orig", "mask")]
    place, given, unused = _best_match(file, {*own, *masked, *pruned})
    for key in filter(given.__contains__, pruned):
        given |= {f"{key}_orig": given.pop(key), f"{key}_mask": own[f"{key}_mask"]}
    match_masks(network, [*own, *given])
    return place, given, [*unused, *sorted(given.keys() - network.state_dict().keys())]


def _underlying(network: nn.Module, file: WeightsFile) -> dict[str, Tensor]:
    """Those of a head that is new, or in another order, are left out."""
    own, state = network.state_dict(), file.state_dicts.get("", {})
    same = [k for k, v in file.computed.items() if k in own and own[k].equal(v.to(own[k].dtype))]
    others = with_computed(state, file.computed, same)
    return {key: value for key, value in state.items() if key not in others}


def _in_order(tensor: Tensor, wider: Sequence[int], order: list[Any]) -> Tensor | None:
    """With its classes in this order; None unless it has one entry for each class."""
    for axis, (size, other) in enumerate(zip(tensor.shape, wider, strict=True)):
        if size != other:
            if size != len(order):
                return None
            tensor = tensor.index_select(axis, torch.tensor(order))
    return tensor


def _best_match(
    file: WeightsFile, own: Collection[str]
) -> tuple[str, dict[str, Tensor], list[str]]:
    """The place and the prefix, such as `module.`, under which the file has most of the keys."""
    wrappers = {"module", "_orig_mod"} - {part for key in own for part in key.split(".")}
    plain = {
        place: {".".join(p for p in k.split(".") if p not in wrappers): v for k, v in state.items()}
        for place, state in file.state_dicts.items()
    }
    hits = Counter(
        (place, key[:start])
        for place, state in plain.items()
        for key in state
        for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == "."))
        if key[start:] in own
    )
    largest = max(plain, key=lambda place: len(plain[place]))
    place, prefix = hits.most_common(1)[0][0] if hits else (largest, "")
    state = plain[place]
    given = {key: state[prefix + key] for key in own if prefix + key in state}
    unused = [key for key in state if not key.startswith(prefix) or key[len(prefix) :] not in given]
    return ".".join(filter(None, (place, prefix.rstrip(".")))), given, unused


def _mismatch(key: str, own: dict[str, Tensor], given: dict[str, Tensor]) -> str:
    if key not in given:
        return f"{key} is absent there"
    return f"{key} is {tuple(given[key].shape)} there and {tuple(own[key].shape)} here"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
