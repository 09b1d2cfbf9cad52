"""Hugging Face transformers: classifiers, encoders and causal language models."""

import inspect
import re
from typing import Any

import attrs
import torch
from torch import Tensor, nn

import glasswork as gw
from glasswork_adapters._vision import as_image, last_layer

# The last layer whose positions still matter: a class token hears the patches only up to the last
# attention.
_FEATURE_MAPS: dict[str, gw.Layout] = {
    r"swin\w*\.layernorm": "tokens",
    r".*\.\d+\.(layernorm_before|norm1)": "tokens",
    r".*\.stages\.\d+": "channels_first",
}


def _keywords(module: Any, x: Any) -> dict[str, Any]:
    if isinstance(x, tuple):
        x = dict(zip((module.main_input_name, "attention_mask"), x, strict=True))
    keywords = dict(x) if isinstance(x, dict) else {module.main_input_name: x}
    if getattr(module.config, "use_cache", False):
        keywords["use_cache"] = False
    keywords.pop("labels", None)
    return {**keywords, "return_dict": True}


@gw.saveable("adapters.transformers_call")
@attrs.frozen
class Call:
    """Calls a model with no cache. With `pool`, adds the `embedding` of each row."""

    pool: bool = False

    def __call__(self, module: Any, x: Any) -> Any:
        """Run the model."""
        keywords = _keywords(module, x)
        mask = keywords.get("attention_mask")
        if hasattr(module, "score") and mask is not None and not mask.all():
            # It reads the last token that is not this one, whatever the mask says.
            if (pad := module.config.pad_token_id) is None:
                raise gw.ModelError(
                    "This model cannot find padding until config.pad_token_id is set."
                )
            if "input_ids" in keywords:
                keywords["input_ids"] = keywords["input_ids"].masked_fill(mask == 0, pad)
        returned = module(**keywords)
        if not self.pool:
            return returned
        hidden = returned.last_hidden_state
        if module.main_input_name == "input_ids":
            real = torch.ones_like(hidden[..., :1]) if mask is None else mask.unsqueeze(-1)
            embedding = (hidden * real).sum(1) / real.sum(1)
        elif (embedding := getattr(returned, "pooler_output", None)) is None:
            embedding = hidden.mean(1)
        return {"embedding": embedding.flatten(1), "last_hidden_state": hidden}


@gw.saveable("adapters.next_token")
@attrs.frozen
class NextToken:
    """Gives a causal language model's logits after each row's last real token."""

    def __call__(self, module: Any, x: Any) -> Tensor:
        """Run the model, projecting only that one position onto the vocabulary."""
        keywords = _keywords(module, x)
        mask = keywords.get("attention_mask", torch.ones_like(keywords["input_ids"]))
        places = (mask != 0).cumsum(1)
        if "position_ids" in inspect.signature(module.forward).parameters:
            keywords.setdefault("position_ids", (places - 1).clamp(min=0))
        last = places.argmax(1).view(-1, 1, 1)

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].take_along_dim(last, 1)

        with module.get_output_embeddings().register_forward_pre_hook(narrow):
            logits: Tensor = module(**keywords).logits[:, 0]
        return logits


def adapt(module: Any) -> gw.Model:
    """Read the outputs, class names and layers from the model's class and configuration."""
    config, call = module.config, Call()
    name = " ".join(cls.__name__ for cls in type(module).__mro__)
    if "Classification" in name:
        regression = config.problem_type == "regression" or config.num_labels == 1
        multilabel = config.problem_type == "multi_label_classification"
        kind = "values" if regression and not multilabel else "logits"
        names = config.id2label if kind == "values" or config.num_labels > 1 else None
        outputs = {"logits": gw.Output("logits", kind, multilabel, names)}
    elif "SemanticSegmentation" in name:
        outputs = {"output": gw.Output(kind="logits", classes=config.id2label)}
    elif "QuestionAnswering" in name:
        outputs = {key: gw.Output(key, "logits") for key in ("start_logits", "end_logits")}
    elif re.search("CausalLM|LMHeadModel", name) and "MaskedLM" not in name:
        return gw.Model(
            module,
            outputs={"next_token": gw.Output(kind="logits")},
            call=NextToken(),
            hints=_hints(module),
        )
    elif module.base_model is module and not hasattr(module, "logit_scale"):
        call = Call(pool=True)
        outputs = {key: gw.Output(key, "embedding") for key in ("embedding", "last_hidden_state")}
    else:
        outputs = {"output": gw.Output()}
    return gw.Model(module, outputs=outputs, call=call, hints=_hints(module))


def _hints(module: Any) -> gw.Hints:
    if module.main_input_name != "input_ids":
        layer, layout = last_layer(module, _FEATURE_MAPS)
        return gw.Hints(feature_map=layer, layout=layout)
    try:
        words = module.get_input_embeddings()
    except NotImplementedError:
        words = None
    names = [name for name, layer in module.named_modules() if layer is words]
    if names and names[0].endswith("shared"):  # It only lends its weights to the two stacks.
        tied = (name for name, _ in module.named_modules() if name.endswith("encoder.embed_tokens"))
        names = [*tied, *names]
    ids = [
        getattr(module.config, f"{name}_token_id", None) for name in ("pad", "bos", "eos", "sep")
    ]
    known = tuple(token for token in ids if isinstance(token, int))
    return gw.Hints(
        embedding=next(iter(names), None),
        baseline=known[0] if known else None,
        special_tokens=known,
    )


@attrs.frozen(eq=False)
class Texts:
    """Reads texts, or pairs of texts, padding them on the right."""

    tokenizer: Any

    def __call__(self, texts: list[Any]) -> dict[str, Tensor]:
        """Tokenize."""
        if not isinstance(texts[0], str | tuple | list):
            raise gw.DataError(f"This model reads texts, but was given {type(texts[0]).__name__}.")
        encoded = self.tokenizer(texts, return_attention_mask=True, verbose=False)
        for text, ids in zip(texts, encoded["input_ids"], strict=True):
            if not 0 < len(ids) <= self.tokenizer.model_max_length:
                raise gw.DataError(
                    f"The text {text!r:.60} has {len(ids)} tokens, but the model takes 1 to "
                    f"{self.tokenizer.model_max_length}. Shorten it, or pass the output of "
                    "tokenizer(texts, truncation=True, padding=True, return_tensors='pt')."
                )
        fills = {"input_ids": self.tokenizer.pad_token_id or 0}
        width = max(map(len, encoded["input_ids"]))
        return {
            key: torch.tensor(
                [r + [fills.get(key, 0)] * (width - len(r)) for r in rows], device="cpu"
            )
            for key, rows in encoded.items()
        }

    def tokens(self, ids: list[int]) -> list[str]:
        """Spell each token."""
        return [self.tokenizer.decode([token]) for token in ids]


def with_tokenizer(model: gw.Model, tokenizer: Any) -> gw.Model:
    """Read texts, with the mask token as the baseline, and name a language model's classes."""

    def ids(*names: str) -> tuple[int, ...]:
        found = (getattr(tokenizer, f"{name}_token_id", None) for name in names)
        return tuple(token for token in found if token is not None)

    reader = Texts(tokenizer)
    if isinstance(model.call, NextToken):
        size = model.module.get_output_embeddings().weight.shape[0]  # type: ignore[operator]
        names = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))])
        model = gw.wrap(model, classes=names + [f"<{i}>" for i in range(len(names), size)])
    hints = attrs.evolve(
        model.hints,
        baseline=(*ids("mask", "unk", "pad", "eos"), 0)[0],
        special_tokens=ids("cls", "sep", "bos", "eos", "pad"),
    )
    return model.replace(reader=reader, hints=hints)


@attrs.frozen(eq=False)
class Images:
    """Reads images through a processor."""

    processor: Any

    def __call__(self, images: list[Any]) -> Any:
        """Give the pixel values, or a dict if the processor makes more than those."""
        made = self.processor([as_image(image, "RGB") for image in images], return_tensors="pt")
        return made["pixel_values"] if len(made) == 1 else dict(made)


def with_processor(model: gw.Model, processor: Any) -> gw.Model:
    """Read images, and note their normalisation."""
    hints = model.hints
    if getattr(processor, "do_normalize", False):
        mean, std = (
            tuple(torch.tensor(v, device="cpu").flatten().tolist())
            for v in (processor.image_mean, processor.image_std)
        )
        hints = attrs.evolve(hints, mean=mean, std=std)
    return model.replace(reader=Images(processor), hints=hints)
