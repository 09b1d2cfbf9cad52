"""time-interpret's Dynamask."""

import logging
import warnings

import pytorch_lightning as pl
from tint.attr import DynaMask
from tint.attr.models import MaskNet

logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
logging.getLogger("lightning").setLevel(logging.ERROR)


class Regularised(MaskNet):
    """Lightning 2 no longer calls the hook in which MaskNet adds its area and time penalties."""

    def training_step(self, batch, batch_idx):
        return self.training_step_end(self.step(batch, batch_idx, "train"))


def dynamask(module, x, recipe):
    """Fit masks for the series `x` by Adam, on the squared error."""
    network = Regularised(
        module,
        perturbation="gaussian_blur",
        sigma_max=recipe.sigma,
        keep_ratio=list(recipe.areas),
        size_reg_factor_init=recipe.first_weight,
        size_reg_factor_dilation=recipe.growth,
        time_reg_factor=recipe.smoothness,
        lr=0.03,
    )
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    with warnings.catch_warnings(action="ignore"):
        trainer = pl.Trainer(max_epochs=recipe.steps, accelerator=x.device.type, devices=1, **quiet)
        return DynaMask(module).attribute(x, trainer=trainer, mask_net=network, batch_size=len(x))
