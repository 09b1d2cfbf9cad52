"""Models by name: a saved file, a Hugging Face or timm checkpoint, or the user's own code."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import torch
from torch import nn

import glasswork as gw
from glasswork import kit
from glasswork_workbench.files import Files
from glasswork_workbench.settings import File, Model
from glasswork_workbench.weights import SUFFIXES, load_weights

_FACTORY = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<name>[A-Za-z_][\w.]*)")
_HUB = re.compile(r"(hf-hub:)?\w[\w.-]*/[\w.-]+")


@attrs.frozen(kw_only=True)
class Code:
    """What a saved file needs if its model has code of its own."""

    base: Model | None = gw.setting(None, "For a saved file: the model that it was made from.")
    arguments: Mapping[str, Any] = gw.setting(attrs.Factory(dict), "Keywords for the factory.")
    preprocess: str | None = gw.setting(
        None, "A tokenizer, transform or scaler, as package.module:name or a Hugging Face name."
    )
    step: str | None = gw.setting(None, "The step to take, of a file with several models.")


@attrs.frozen(kw_only=True)
class Source(Code):
    """How a model is built."""

    weights: File | None = gw.setting(None, "A .safetensors file or a PyTorch state dict to load.")
    kind: Literal["logits", "probabilities", "log_probabilities", "values", "embedding"] | None = (
        gw.setting(None, "What the model returns. Say values for a regression.")
    )
    multilabel: bool | None = gw.setting(None, "Whether each class has its own probability.")
    classes: tuple[str, ...] = gw.setting((), "The class names, in order.")
    reference: File | None = gw.setting(None, "Training rows, whose typical row is the baseline.")
    device: str | None = gw.setting(None, "Where to run the model, such as cuda.")


@attrs.frozen
class Models:
    """Finds models from a folder. Code is imported only if it is `trusted`."""

    files: Files
    folder: Path = Path()
    trusted: bool = True

    def path(self, name: str) -> Path:
        """Give the path of an input."""
        return self.files.reading(self._place(name))

    def _place(self, name: str) -> Path:
        return self.folder / os.path.expanduser(name)  # noqa: PTH111 (Path's raises on ~unknown.)

    def check(self, name: str, code: Code) -> None:
        """Refuse what cannot be loaded, as far as that shows without loading anything."""
        forms = [self._form(text) for text in (name, code.base) if text is not None]
        if code.preprocess:
            self._form(code.preprocess)
        if code.arguments and "factory" not in forms:
            raise gw.SettingsError("--arguments is for a model given as package.module:factory.")
        if (code.base or code.step) and forms[0] != "file":
            raise gw.SettingsError("--base and --step are for a saved Glasswork file.")
        for file in (getattr(code, "weights", None), getattr(code, "reference", None)):
            if file is not None:
                self.path(file)

    def _form(self, name: str) -> Literal["factory", "file", "hub", "timm"]:
        if _FACTORY.fullmatch(name):
            if not self.trusted:
                raise gw.SettingsError(
                    f"{name!r} would run Python code. If you trust the file and that code, run it "
                    "with --trust-code."
                )
            return "factory"
        path = self._place(name)
        if path.suffix.lower() in SUFFIXES:
            raise gw.ModelError(
                f"{name} has weights but no architecture. Give the model as package.module:factory "
                f"and the file as --weights."
            )
        if path.is_dir():
            self.path(str(Path(name, "config.json")))
            self.path(name)
            return "hub"
        if not path.exists() and path.suffix.lower() not in (".glass", ".py"):
            if name.startswith(("timm/", "hf-hub:")) or re.fullmatch(r"\w+(\.\w+)?", name):
                return "timm"
            if _HUB.fullmatch(name):
                return "hub"
        self.path(name)
        return "file"

    def saved(self, name: str, code: Code) -> Any:
        """Load whatever a Glasswork file holds."""
        made_from = Code(arguments=code.arguments, preprocess=code.preprocess)
        base = code.base and self.model(code.base, made_from, trained=False)
        return gw.load(self.path(name), base=base)

    def model(self, name: str, code: Code, *, trained: bool) -> gw.Model:
        """Load a model. If it must be `trained`, a factory may not leave its weights to chance."""
        weights, form = getattr(code, "weights", None), self._form(name)
        preprocess = None
        if form == "file":
            found = pick_model(self.saved(name, code), name, code.step)
        elif form == "factory":
            found = self._built(name, code.arguments, trained and not weights)
        elif form == "timm":
            found = _timm(name, pretrained=trained and not weights)
        else:
            found = _transformer(self._hub_name(name), complete=trained and not weights)
            preprocess = None if code.preprocess else _processor(self._hub_name(name))
        if code.preprocess and not code.base:
            preprocess = self._preprocessor(code.preprocess)
        model = gw.wrap(found, preprocess=preprocess)
        if weights:
            load_weights(
                found if isinstance(found, nn.Module) else model.module, self.path(weights)
            )
        return model

    def _hub_name(self, name: str) -> str:
        path = self._place(name)
        return str(path) if path.is_dir() else name

    def _preprocessor(self, name: str) -> Any:
        if self._form(name) == "factory":
            return self.imported(name)
        return _processor(self._hub_name(name))

    def imported(self, name: str) -> Any:
        """Import `package.module:name` or `file.py:name`, looking first in the folder."""
        if self._form(name) != "factory":
            raise gw.SettingsError(f"{name!r} is not of the form package.module:name.")
        module, _, attribute = name.rpartition(":")
        folder = self.folder
        if module.endswith(".py"):
            folder, module = self.path(module).parent, Path(module).stem
        if (place := str(folder.resolve())) not in sys.path:
            sys.path.insert(0, place)
        try:
            imported = importlib.import_module(module)
            found = functools.reduce(getattr, attribute.split("."), imported)
        except (Exception, SystemExit) as error:
            raise gw.ModelError(f"Cannot import {name}. {type(error).__name__}: {error}") from error
        if file := getattr(imported, "__file__", None):
            self.files.reading(Path(file))
        return found

    def _built(self, name: str, arguments: Mapping[str, Any], trained: bool) -> Any:
        factory = self.imported(name)
        if isinstance(factory, nn.Module | gw.Model):
            raise gw.ModelError(f"{name} is a model. Name a function or class that makes one.")

        def build(seed: int) -> Any:
            try:
                with kit.seeded(seed):
                    return factory(**arguments)
            except (Exception, SystemExit) as error:
                raise gw.ModelError(f"{name} failed. {type(error).__name__}: {error}") from error

        made = build(0)
        if trained and gw.wrap(made).fingerprint() != gw.wrap(build(1)).fingerprint():
            raise gw.ModelError(f"{name} makes a model with random weights. Give its --weights.")
        return made


def pick_model(saved: Any, name: str, step: str | None) -> gw.Model:
    """Give the model in a saved file."""
    entries = saved if isinstance(saved, gw.Results) else {name: saved}
    found = {key: value for key, value in entries.items() if isinstance(value, gw.Model)}
    if not found:
        raise gw.ModelError(f"{name} holds a result, not a model.")
    if step is not None and step not in found:
        raise gw.SettingsError(gw.unknown("step with a model", step, found))
    if step is None and len(found) > 1:
        raise gw.ModelError(f"{name} holds the models {gw.listing(found)}. Choose with --step.")
    return found[step or next(iter(found))]


def _library(name: str, wanted: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        why = f"There is no file {wanted}, and loading it by name needs: pip install {name}"
        raise gw.ModelError(why) from error


def _timm(name: str, *, pretrained: bool) -> Any:
    timm, own = _library("timm", name), name.removeprefix("timm/")
    if not own.startswith("hf-hub:") and not timm.is_model(own):
        raise gw.ModelError(
            f"{name!r} is no file and no timm model. A Hugging Face name has its owner in front, "
            "and your own code is named as package.module:factory."
        )
    try:
        return timm.create_model(own, pretrained=pretrained)
    except Exception as error:
        raise gw.ModelError(f"Cannot load {name} with timm: {error}") from error


def _transformer(name: str, *, complete: bool) -> Any:
    """Load the class that the checkpoint was saved from, and never code that comes with it."""
    library = _library("transformers", name)
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved = (config.architectures or [""])[0]
        cls: Any = getattr(library, saved, None)
        # A backbone's masked-word head is of no use here.
        if not hasattr(cls, "base_model_prefix") or re.search("MaskedLM|PreTraining", saved):
            cls = library.AutoModel
        module, info = cls.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
        )
    except Exception as error:
        why = str(error).partition("\n")[0]
        raise gw.ModelError(f"{name} is no file, and transformers cannot load it: {why}") from error
    if complete and (missing := [key for key in info["missing_keys"] if "pooler" not in key]):
        raise gw.ModelError(f"{name} lacks the weights {gw.listing(sorted(missing), 3)}.")
    return module


def _processor(name: str) -> Any:
    try:
        return _library("transformers", name).AutoProcessor.from_pretrained(
            name, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        why = str(error).partition("\n")[0]
        raise gw.ModelError(
            f"{name} has no tokenizer or processor; give --preprocess. {why}"
        ) from error
