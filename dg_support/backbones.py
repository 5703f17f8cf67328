"""--backbone: a timm model as the body of a detector."""

import inspect
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dg_common as dg

from .extras import import_extra

MAX_LEARNING_RATE = 3e-4  # with AdamW; at a higher rate, a pretrained backbone loses accuracy on a small data set
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# What lets timm's transformers take images of any size
ANY_SIZE = {"dynamic_img_size": True, "dynamic_img_pad": True, "strict_img_size": False}


def select_body(config: dg.Config, weights: dg.InitialWeights) -> dg.BuildBody:
    """Return the `build_body` argument of a script's build_detector."""
    pretrained = config.weights != "none"
    lr_factor = min(1.0, MAX_LEARNING_RATE / config.lr) if pretrained and config.optimizer == "adamw" else 1.0
    download = pretrained and not weights.state
    return partial(TimmBody, config.backbone or "", pretrained=pretrained, download=download, lr_factor=lr_factor)


class TimmBody(nn.Module):
    """The model's maps at the given strides, layer-normalised, since their scales differ widely between models.

    As with our ResNets, a pretrained one does not train its norms or its layers before stride 8. Nor does it train
    its depthwise kernels, whose gradients are a third of ConvNeXt's step on a CPU and gain nothing.
    """

    keeps_norms = True  # see evaluate.fold_norms
    gain: Tensor
    offset: Tensor

    def __init__(
        self, name: str, strides: list[int], normalised: bool, pretrained: bool, download: bool, lr_factor: float
    ) -> None:
        super().__init__()
        self.strides = strides
        self.pretrained = pretrained
        self.lr_factor = lr_factor
        self.model, self.map_indices = create_model(name, strides, download)
        self.channels = [self.model.feature_info.channels()[map_index] for map_index in self.map_indices]
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

        # These convert the detector's input (normalised as for ImageNet, or in 0..1) to the model's own normalisation.
        statistics = {
            key: torch.tensor(self.model.pretrained_cfg.get(key, IMAGENET[key]))[:, None, None] for key in IMAGENET
        }
        mean, std = (torch.tensor(IMAGENET[key])[:, None, None] for key in IMAGENET) if normalised else (0.0, 1.0)
        self.register_buffer("gain", std / statistics["std"], persistent=False)
        self.register_buffer("offset", (mean - statistics["mean"]) / statistics["std"], persistent=False)
        self.freeze_layers(name)

    def freeze_layers(self, name: str) -> None:
        """One trial pass shows whether the model takes any size, and which layers are unused or before stride 8."""
        early_layers: list[nn.Module] = []

        def record_layer(layer: nn.Module, _: object, output: object) -> None:
            if (
                isinstance(output, Tensor)
                and output.ndim == 4
                and {(24, 40), (48, 80), (96, 160)} & get_spatial_shapes(output)
            ):
                early_layers.append(layer)

        hooks = [
            layer.register_forward_hook(record_layer) for layer in self.model.modules() if not list(layer.children())
        ]
        try:
            maps = self.eval()(torch.zeros(1, 3, 96, 160))
        except (AssertionError, RuntimeError) as error:
            raise dg.InputError(
                f"--backbone {name} does not take images of any size ({error}); choose another"
            ) from error
        for hook in hooks:
            hook.remove()
        torch.stack([level.sum() for level in maps.values()]).sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
            parameter.grad = None
        if self.pretrained:
            for layer in self.model.modules():
                depthwise = isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1
                if depthwise or layer in early_layers or isinstance(layer, nn.BatchNorm2d):
                    layer.requires_grad_(False)
            for prefix in {key.rpartition(".")[0] for key, _ in self.model.named_parameters()}:
                block = self.model.get_submodule(prefix)
                if any(child in early_layers for child in block.children()):  # such as the gain of an early block
                    for parameter in block.parameters(recurse=False):
                        parameter.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.pretrained:
            for layer in self.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
        return self

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.model(x * self.gain + self.offset)
        reductions = self.model.feature_info.reduction()
        levels = {}
        for index, (map_index, stride) in enumerate(zip(self.map_indices, self.strides, strict=True)):
            level = maps[map_index] if self.channels_last else maps[map_index].permute(0, 2, 3, 1)
            level = F.layer_norm(level, [self.channels[index]]).permute(0, 3, 1, 2)
            if reductions[map_index] != stride:  # a plain transformer has one stride
                level = F.interpolate(level, (x.shape[2] // stride, x.shape[3] // stride), mode="bilinear")
            levels[str(index)] = level
        return levels


def get_spatial_shapes(output: Tensor) -> set[tuple[int, ...]]:
    """Return a map's height and width, whether its channels come first or last."""
    return {tuple(output.shape[2:]), tuple(output.shape[1:3])}


def create_model(name: str, strides: list[int], download: bool) -> tuple[Any, list[int]]:
    """Return the model, truncated after the last map that is needed, and the index of the map for each stride."""
    timm = import_extra("timm", "--backbone")
    try:
        with torch.device("meta"):
            accepted = inspect.signature(type(timm.create_model(name))).parameters
            options: dict[str, Any] = {key: value for key, value in ANY_SIZE.items() if key in accepted}
            info: Any = timm.create_model(name, features_only=True, **options).feature_info
        available = dict(zip(info.reduction(), info.out_indices, strict=True))
        indices = [available[min(available, key=lambda reduction: abs(reduction - stride))] for stride in strides]
        used = sorted(set(indices))
        model = timm.create_model(name, pretrained=download, features_only=True, out_indices=used, **options)
    except Exception as error:  # timm and the hub have error types of their own
        raise dg.InputError(f"--backbone {name}: {error}") from error
    return model, [used.index(index) for index in indices]
