"""No network may behave differently under the kernels."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

from cifar_lab.kernels.modules import use_winograd
from cifar_lab.models.checkpointing import enable_checkpointing
from cifar_lab.models.resnet import BasicBlock
from cifar_lab.models.speednet import ResidualPair


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def batch(channels=16, side=12):
    return torch.randn(16, channels, side, side).contiguous(memory_format=torch.channels_last)


def conv(inputs=16, **options):
    return nn.Conv2d(inputs, 16, **{"kernel_size": 3, "padding": 1} | options)


def norm(**options):
    layer = nn.BatchNorm2d(16, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def block():
    return nn.Sequential(conv(), nn.MaxPool2d(2), norm(), nn.SiLU())


def both(make):
    """The network in float64 by torch, and in float32 by the kernels."""
    networks = []
    for _ in range(2):
        torch.manual_seed(0)
        networks.append(make().to(memory_format=torch.channels_last))
    use_winograd(networks[1])
    return networks[0].double(), networks[1]


def assert_agree(ours, exact):
    scale = max(tensor.abs().max().item() for tensor in exact)
    for own, other in zip(ours, exact, strict=True):
        torch.testing.assert_close(own.double(), other.double(), atol=1e-4 * scale, rtol=0)


def assert_same_meaning(make, images):
    """Over two steps of training, and in evaluation with and without gradients."""
    exact, fast = both(make)
    for training, with_grad in [(True, True), (True, True), (False, True), (False, False)]:
        outputs, grads = [], []
        for network, own in ((fast, images), (exact, images.double())):
            with torch.set_grad_enabled(with_grad):
                outputs.append(network.train(training)(own))
            if outputs[-1].requires_grad:
                trained = [p for p in network.parameters() if p.requires_grad]
                grads.append(torch.autograd.grad(outputs[-1].sin().sum(), trained))
        assert outputs[0].stride() == outputs[1].stride()
        assert_agree(outputs[:1], outputs[1:])
        if grads:
            assert_agree(*grads)
    states = [network.state_dict() for network in (fast, exact)]
    assert list(states[0]) == list(states[1])
    for key, value in states[1].items():
        torch.testing.assert_close(states[0][key].to(value.dtype), value, atol=1e-5, rtol=1e-5)
    return fast.train()


def steps_of(result):
    """What made a tensor, first step first."""
    node, names = result.grad_fn, []
    known = ("winograd", "stem", "batch_norm", "Convolution", "BatchNorm", "Pool", "Relu", "Silu")
    while node is not None:
        names += [name for name in known if name in node.name()]
        node = node.next_functions[0][0] if node.next_functions else None
    return " ".join(reversed(names))


@pytest.mark.parametrize(
    ("layers", "steps"),
    [
        ([conv()], "winograd"),
        ([conv(padding="same", bias=False), nn.ReLU(inplace=True)], "winograd Relu"),
        ([conv(), nn.MaxPool2d(2), nn.ReLU(inplace=True)], "winograd Relu"),
        ([conv(), nn.MaxPool2d(2, ceil_mode=True)], "winograd Pool"),
        ([conv(), nn.MaxPool2d(2, stride=1)], "winograd Pool"),
        ([conv(), nn.MaxPool2d(3)], "winograd Pool"),
        ([conv(stride=2), nn.MaxPool2d(2)], "winograd Pool"),
        ([conv(stride=(1, 2))], "Convolution"),
        ([conv(padding=0)], "Convolution"),
        ([conv(dilation=2)], "Convolution"),
        ([conv(groups=2)], "Convolution"),
        ([conv(padding_mode="reflect")], "Convolution"),
        ([conv(kernel_size=1)], "Convolution"),
        ([conv(3), norm(), nn.MaxPool2d(2), nn.ReLU(inplace=True)], "stem batch_norm"),
        ([conv(3, kernel_size=2, padding=0).requires_grad_(False), nn.SiLU(), conv()], "winograd"),
        ([conv(3, kernel_size=(3, 1))], "Convolution"),
        ([conv(), norm(), nn.ReLU(), nn.MaxPool2d((2, 2))], "winograd batch_norm"),
        ([conv(), norm(), nn.MaxPool2d(2), nn.SiLU(inplace=True)], "winograd batch_norm"),
        ([conv(), norm(), nn.SiLU(), nn.MaxPool2d(2)], "winograd batch_norm Pool"),
        ([conv(padding=0), nn.MaxPool2d(2), norm(), nn.ReLU(), nn.MaxPool2d(2)],
         "Convolution Pool batch_norm Pool"),  # an odd side
        ([conv(), norm(), nn.LeakyReLU(inplace=True)], "winograd batch_norm Relu"),
        ([conv(), norm(momentum=None), nn.ReLU()], "winograd batch_norm"),
        ([conv(), norm(momentum=0.0, eps=0.5), nn.ReLU()], "winograd batch_norm"),
        ([conv(), norm(affine=False), nn.ReLU()], "winograd batch_norm"),
        ([conv(), norm(track_running_stats=False), nn.ReLU()], "winograd batch_norm"),
        ([conv(), norm().requires_grad_(False), nn.ReLU()], "winograd batch_norm"),
        ([conv().requires_grad_(False), norm(), nn.ReLU()], "batch_norm"),
        ([conv(), norm(), nn.ReLU()] * 2, "winograd batch_norm winograd batch_norm"),
    ],
)  # fmt: skip
def test_a_network_keeps_its_keys_and_its_meaning(layers, steps):
    # Drawn again under the seed: with some weights, rounding decides a near tie in the pooling.
    for parameter in nn.Sequential(*layers).parameters():
        nn.init.normal_(parameter, std=0.05 if parameter.ndim > 1 else 1)
    images = batch(layers[0].in_channels)
    fast = assert_same_meaning(lambda: nn.Sequential(*copy.deepcopy(layers)), images)
    assert steps_of(fast(images)) == steps
    assert repr(fast) == repr(nn.Sequential(*layers))
    assert_agree([fast[:1](images)], [layers[0](images)])


def own_forward(place):
    network = block()
    layer = network[place]
    layer.forward = lambda images: 3 * type(layer).forward(layer, images)
    return network


def hooked(place):
    network = block()
    network[place].register_forward_hook(lambda _, __, output: output + output.shape[2] / 12)
    return network


def parametrized(wrap, place):
    network = block()
    wrap(network[place])
    return network


def residual(change=lambda _: None, stride=1):
    # Small, since among many inputs of a ReLU some lie so near 0 that rounding decides.
    network = nn.Sequential(nn.AvgPool2d(3), conv(), BasicBlock(16, 16 * stride, stride, False))
    change(network[2])
    return network


def pair(change=lambda _: None, activate=nn.SiLU):
    network = nn.Sequential(nn.AvgPool2d(3), conv(), ResidualPair(16, 32, activate))
    for layer in network[2].branch[::3]:
        layer.reset_parameters()  # as identities, they would hide a branch that is left out
    change(network[2].requires_grad_())
    return network


def tripled(layer):
    layer.register_forward_hook(lambda _, __, output: 3 * output)


def untracked():
    network = block()
    network[2].track_running_stats = False
    return network


class Scaled(nn.Conv2d):
    def forward(self, images):
        return 2 * super().forward(images)


class Reversed(nn.Sequential):
    def forward(self, features):
        for layer in reversed(self):
            features = layer(features)
        return features


class Calling(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.block, self.how = block(), how

    def forward(self, images):
        return self.how(self.block, images)


def by_keyword(layers, images):
    return layers[3](input=layers[2](input=layers[0](input=layers(input=images))))


def vmapped(layers, images):
    mapped = torch.func.vmap(layers[:2])(torch.stack([images, images.flip(3)]))
    return layers[2:](mapped.mean(0))


def channels_first(layers, images):
    return layers[2:](layers[:2](images).contiguous()).view(len(images), -1)


ODD_NETWORKS = {
    **{f"own forward {place}": lambda place=place: own_forward(place) for place in range(4)},
    **{f"hook {place}": lambda place=place: hooked(place) for place in range(4)},
    "spectral norm": lambda: parametrized(parametrizations.spectral_norm, 0),
    "weight norm of BatchNorm": lambda: parametrized(parametrizations.weight_norm, 2),
    "old spectral norm": lambda: parametrized(nn.utils.spectral_norm, 0),
    "residual": residual,
    "residual at stride 2": lambda: residual(stride=2),
    "residual, hook on the branch": lambda: residual(lambda own: tripled(own.branch)),
    "residual, hook on the last norm": lambda: residual(lambda own: tripled(own.branch[-1])),
    "residual, frozen": lambda: residual(lambda own: own.requires_grad_(False)),
    "pair": pair,
    "pair with GELU": lambda: pair(activate=nn.GELU),
    "pair, hook on the activation": lambda: pair(lambda own: tripled(own.activate)),
    "statistics no longer tracked": untracked,
    "subclass of Conv2d": lambda: nn.Sequential(Scaled(16, 16, 3, padding=1), nn.MaxPool2d(2)),
    "subclass of Sequential": lambda: Reversed(*block()),
    "by keyword": lambda: Calling(by_keyword),
    "vmapped": lambda: Calling(vmapped),
    "channels first": lambda: Calling(channels_first),
}


@pytest.mark.parametrize("name", ODD_NETWORKS)
def test_unusual_networks_keep_their_meaning(name):
    assert_same_meaning(ODD_NETWORKS[name], batch())


@pytest.mark.parametrize("layers", [residual, pair])
def test_a_residual_block_adds_and_activates_within_its_last_norm(layers):
    assert steps_of(both(layers)[1](batch())) == "winograd winograd batch_norm winograd batch_norm"


def test_hooks_for_all_modules_see_every_layer():
    network, seen = both(block)[1], []
    with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
        network(batch())
    assert seen == [*network, network]


def gradient_penalty(network, images):
    (slope,) = torch.autograd.grad(network(images).sin().sum(), images, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(network.parameters()))


def hessian_product(network, images):
    weights = list(network.parameters())
    grads = torch.autograd.grad(network(images.detach()).sin().sum(), weights, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), weights)


def batched_gradients(network, images):
    output = network(images)
    many = torch.stack([output.detach().cos(), output.detach().sin()])
    return torch.autograd.grad(output, images, many, is_grads_batched=True)


def forward_mode(network, images):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(network(forward_ad.make_dual(images, images.cos())))


def per_image_gradients(network, images):
    def loss(weights, image):
        return torch.func.functional_call(network.eval(), weights, image[None]).sin().sum()

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
    return list(each(dict(network.named_parameters()), images).values())


def training_between_passes(network, images):
    frozen = network.eval()(images)
    network.train()(images)
    return torch.autograd.grad(frozen.sum(), network[0].weight)


@pytest.mark.parametrize(
    "derivatives",
    [
        gradient_penalty,
        hessian_product,
        batched_gradients,
        forward_mode,
        per_image_gradients,
        training_between_passes,
    ],
)
@pytest.mark.parametrize(
    "layers", [lambda: [*block()] * 2, residual, pair], ids=["shared", "residual", "pair"]
)
def test_other_derivatives_agree_with_torch(derivatives, layers):
    exact, fast = both(lambda: nn.Sequential(conv(3), *layers()))
    images = batch(3)
    expected = derivatives(exact, images.double().requires_grad_())
    assert_agree(derivatives(fast, images.requires_grad_()), expected)


def test_checkpointing_changes_no_bit():
    def step(checkpointing):
        torch.manual_seed(0)
        network = nn.Sequential(conv(3), norm(), nn.SiLU(), block(), block())
        if checkpointing:
            assert enable_checkpointing(network, torch.ones(2, 3, 8, 8)) == 2
        use_winograd(network.to(memory_format=torch.channels_last))
        network(batch(3)).sin().sum().backward()
        return [*(parameter.grad for parameter in network.parameters()), *network.buffers()]

    assert all(map(torch.equal, step(False), step(True)))


def test_copies_keep_the_kernels_and_have_weights_of_their_own():
    network, images, file = both(block)[1], batch(), io.BytesIO()
    torch.save(network, file)
    file.seek(0)
    copies, expected = (
        [copy.deepcopy(network), torch.load(file, weights_only=False)],
        network(images),
    )
    use_winograd(copies[0])
    nn.init.zeros_(network[0].weight)
    assert all(torch.equal(other(images), expected) for other in copies)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_and_counters_see_torchs_own_operators():
    (exact, fast), images = both(lambda: block().eval()), batch()
    with FlopCounterMode(display=False) as counter:
        fast(images)
    assert counter.get_total_flops() == 2 * images.numel() * 16 * 9
    exported, traced = torch.export.export(fast, (images,)), torch.jit.trace(fast, images)
    assert "cifar_lab::" not in str(traced.inlined_graph)
    assert "cifar_lab" not in str(exported.graph)
    others = (exported.module(), traced, torch.jit.script(copy.deepcopy(fast)))
    assert_agree([other(images) for other in others], [exact(images.double())] * 3)


def test_other_precisions_and_wrong_inputs_go_to_torch():
    network, images = both(block)[1], batch()
    with torch.autocast("cpu", torch.bfloat16):
        assert network(images).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="to have 16 channels"):
        network(batch(8))
    with pytest.raises(RuntimeError, match="should contain 8 elements"):
        network[2:](batch(8))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        network[2:](images[:1, :, :1, :1])
    assert network[0](images[0]).shape == (16, 12, 12)
    assert network(images[:0]).shape == (0, 16, 6, 6)
    with torch.inference_mode():
        assert torch.equal(network(images), network(images))
    assert network.double()(images.double()).dtype == torch.float64


def test_an_activation_in_place_still_changes_its_input():
    layer, images = both(lambda: nn.SiLU(inplace=True))[1], batch()
    expected = functional.silu(images)
    assert layer(images) is images
    assert torch.equal(images, expected)
