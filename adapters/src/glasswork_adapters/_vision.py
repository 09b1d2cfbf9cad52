"""timm and torchvision."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

import glasswork as gw

_TORCHVISION_MAPS: dict[str, gw.Layout] = {
    r"encoder\.layers\.\w+\.ln_1": "tokens",
    r"norm": "channels_last",
    r"layer4|features|trunk_output": "channels_first",
}


def last_layer(
    module: nn.Module, patterns: Mapping[str, gw.Layout]
) -> tuple[str | None, gw.Layout | None]:
    """Find the last layer whose name fits the first pattern that any layer fits."""
    names = [name for name, _ in module.named_modules()]
    for pattern, layout in patterns.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            return found[-1], layout
    return None, None


def as_image(item: Any, mode: str) -> Any:
    """Give a PIL image, or an array of bytes with its channels first or last, as a PIL image."""
    from PIL import Image

    if isinstance(item, str):
        raise gw.DataError(f"This model reads images, not {item!r:.60}. Use PIL.Image.open.")
    if not isinstance(item, Image.Image):
        array = np.asarray(item.cpu() if isinstance(item, Tensor) else item)
        array = np.moveaxis(array, 0, -1) if array.shape[-1] > 4 else array
        item = Image.fromarray(array.squeeze(-1) if array.shape[-1] == 1 else array)
    if item.mode.startswith(("I", "F")):
        raise gw.DataError(
            f"This image has more than 8 bits a pixel (mode {item.mode}), and conversion would "
            "clip it. Scale it to 0-255 as the model's training images were."
        )
    return item.convert(mode)


@attrs.frozen(eq=False)
class Transformed:
    """Reads images through a torchvision transform."""

    transform: Any
    mode: str

    def __call__(self, images: list[Any]) -> Tensor:
        """Transform each image, and stack them."""
        tensors = [self.transform(as_image(image, self.mode)) for image in images]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise gw.DataError("The images differ in size. Add a resize and crop to the transform.")
        return torch.stack(tensors)


def with_transform(model: gw.Model, transform: Any) -> gw.Model | None:
    """Read images with a transform that turns them into tensors. Others act inside the model."""
    steps = getattr(transform, "transforms", [transform])
    converting = ("ToTensor", "PILToTensor", "MaybeToTensor", "ToImage", "ImageClassification")
    if not any(type(step).__name__ in converting for step in steps):
        return None
    hints = model.hints
    for step in steps:
        if hasattr(step, "mean") and hasattr(step, "std"):
            mean, std = (tuple(np.ravel(v).tolist()) for v in (step.mean, step.std))
            hints = attrs.evolve(hints, mean=mean, std=std)
    first = next((m for m in model.module.modules() if isinstance(m, nn.Conv2d)), None)
    grey = first.in_channels == 1 if first else len(hints.mean or ()) == 1
    return model.replace(reader=Transformed(transform, "L" if grey else "RGB"), hints=hints)


@gw.saveable("adapters.timm_images")
@attrs.frozen(eq=False, slots=False)
class TimmImages:
    """Reads images as a timm checkpoint's own configuration says."""

    config: dict[str, Any]

    @functools.cached_property
    def _reader(self) -> Transformed:
        from timm.data import create_transform

        grey = self.config["input_size"][0] == 1
        return Transformed(create_transform(**self.config), "L" if grey else "RGB")

    def __call__(self, images: list[Any]) -> Tensor:
        """Transform each image, and stack them."""
        return self._reader(images)


@functools.cache
def _imagenet(subset: str) -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo(subset).label_descriptions()


def adapt_timm(module: Any) -> gw.Model:
    """Read the class names, preprocessing and feature map from the model's configuration."""
    from timm.data import infer_imagenet_subset, resolve_model_data_config

    count, names = getattr(module, "num_classes", None), module.pretrained_cfg.get("label_names")
    if count == module.pretrained_cfg.get("num_classes") and (
        subset := infer_imagenet_subset(module)
    ):
        names = names or _imagenet(subset)
    if count == 0:
        output = gw.Output(kind="embedding")
    else:
        output = gw.Output(kind="logits", classes=names if names and len(names) == count else None)
    layer, layout = last_layer(module, {r"blocks\.\d+\.norm1": "tokens"})
    if layer is None and isinstance(stages := getattr(module, "feature_info", None), list):
        last = str(getattr(module, "output_fmt", "")).endswith("NHWC")
        known: gw.Layout = "channels_last" if last else "channels_first"
        layer, layout = last_layer(module, {re.escape(s["module"]): known for s in stages[-1:]})
    config = resolve_model_data_config(module)
    fits = getattr(module, "in_chans", config["input_size"][0]) == len(config["mean"])
    mean, std = (tuple(config[key]) if fits else None for key in ("mean", "std"))
    hints = gw.Hints(feature_map=layer, layout=layout, mean=mean, std=std)
    reader = TimmImages(config) if fits else None
    return gw.Model(module, outputs={"output": output}, reader=reader, hints=hints)


def adapt_torchvision(module: nn.Module) -> gw.Model:
    """Find the feature map, and name the classes of a 1000-way classifier after ImageNet's."""
    from torchvision.models import ResNet18_Weights

    last = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1:]
    imagenet = last and last[0].out_features == 1000
    names = ResNet18_Weights.DEFAULT.meta["categories"] if imagenet else None
    layer, layout = last_layer(module, _TORCHVISION_MAPS)
    hints = gw.Hints(feature_map=layer, layout=layout)
    return gw.Model(module, outputs={"output": gw.Output(classes=names)}, hints=hints)
