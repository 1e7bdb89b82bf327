"""timm's networks, with or without the weights that were published for them."""

from typing import Any

from torch import nn

from cifar_lab.errors import CifarLabError, did_you_mean, reason_of, require_extra


def timm_network(
    num_classes: int = 10,
    image_size: int = 32,
    architecture: str = "resnet18.a1_in1k",
    pretrained: bool = True,
    drop_path: float = 0.0,
) -> nn.Module:
    """It takes only names that timm knows, so a saved run can name it without being trusted."""
    require_extra("timm", "model=timm", "timm")
    import timm

    known = {*timm.list_models(), *timm.list_pretrained()}
    if architecture not in known:
        hint = did_you_mean(architecture, known) or " timm.list_pretrained() has the names."
        raise CifarLabError(f"timm has no model.architecture={architecture}.{hint}")
    published = timm.get_pretrained_cfg(architecture)
    options: dict[str, Any] = {"drop_path_rate": drop_path} if drop_path else {}
    if published and published.fixed_input_size:
        options["img_size"] = image_size
    try:
        return timm.create_model(architecture, pretrained, num_classes=num_classes, **options)
    except Exception as error:  # the hub's client has errors of many kinds
        if not pretrained or isinstance(error, CifarLabError):
            raise
        raise CifarLabError(
            f"Cannot get timm's {architecture} with its weights: {reason_of(error)}. Without a "
            "connection, use model.pretrained=false init_from=FILE with a copy of the weights."
        ) from error
