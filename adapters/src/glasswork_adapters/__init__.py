"""Adapters for transformers, timm, torchvision, Lightning and scikit-learn.

None of these libraries is imported here: an object can only belong to one that the user imported.
"""

import sys
from typing import Any

import glasswork as gw
from glasswork_adapters import _lightning, _sklearn, _transformers, _vision

__all__ = ["glasswork_adapt", "glasswork_preprocess"]

GLASSWORK_API = 1


def _is(obj: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(obj, getattr(sys.modules[module], name))


@gw.hookimpl(trylast=True)
def glasswork_adapt(obj: Any) -> gw.Model | None:
    """Recognise a model."""
    if _is(obj, "transformers.modeling_utils", "PreTrainedModel"):
        return _transformers.adapt(obj)
    if _is(obj, "transformers.pipelines.base", "Pipeline"):
        return gw.wrap(obj.model, preprocess=obj.image_processor or obj.tokenizer)
    if any(_is(obj, name, "LightningModule") for name in ("lightning", "pytorch_lightning")):
        return _lightning.adapt(obj)
    if "timm" in sys.modules and hasattr(obj, "pretrained_cfg"):
        return _vision.adapt_timm(obj)
    if type(obj).__module__.startswith("torchvision.models."):
        return _vision.adapt_torchvision(obj)
    return None


@gw.hookimpl(trylast=True)
def glasswork_preprocess(model: gw.Model, preprocess: Any) -> gw.Model | None:
    """Recognise a tokenizer, an image processor, a transform or a scaler."""
    if _is(preprocess, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        return _transformers.with_tokenizer(model, preprocess)
    if _is(preprocess, "transformers.image_processing_base", "ImageProcessingMixin"):
        return _transformers.with_processor(model, preprocess)
    if _is(preprocess, "torchvision.models", "WeightsEnum"):
        model = gw.wrap(model, classes=preprocess.meta.get("categories"))
        return _vision.with_transform(model, preprocess.transforms())
    if type(preprocess).__module__.startswith("torchvision.transforms"):
        return _vision.with_transform(model, preprocess)
    if _is(preprocess, "sklearn.base", "BaseEstimator") and hasattr(preprocess, "transform"):
        return _sklearn.with_transformer(model, preprocess)
    return None
