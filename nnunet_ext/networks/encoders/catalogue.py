"""What an encoder's name stands for. The pathology encoders' facts are those of their model cards."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import timm
from timm.layers import SwiGLUPacked
from torch import nn

from nnunet_ext.networks.base import IMAGENET_DEVIATION, IMAGENET_MEAN
from nnunet_ext.storage.hub import hub_repository

Triple = tuple[float, float, float]
Options = dict[str, bool | int | float]
_VIT_MODULES = ("vision_transformer", "eva", "deit")
_NON_COMMERCIAL = "gated; CC BY-NC-ND 4.0, for non-commercial academic research only"
_OF_IMAGENET = ", trained on ImageNet, whose images are for non-commercial research"


@dataclass(frozen=True)
class EncoderSpec:
    """How an encoder is built, how its input is scaled and where its weights are.

    `options` are for the constructor of the timm `architecture`, with `swiglu` and `norm_eps` standing for classes.
    What is None is as timm publishes it for that name. `file` holds the weights in the hub's `repository`.
    """

    architecture: str
    options: Options = field(default_factory=dict)
    mean: Triple | None = None
    deviation: Triple | None = None
    repository: str | None = None
    file: str = "model.safetensors"
    terms: str = ""

    @property
    def is_vit(self) -> bool:
        builder = timm.models.model_entrypoint(self.architecture)
        return builder.__module__.rpartition(".")[2] in _VIT_MODULES

    def build(self, **arguments: Any) -> Any:
        """The timm model, with random weights. It never downloads."""
        options: dict[str, Any] = dict(self.options)
        if options.pop("swiglu", False):
            options |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
        if "norm_eps" in options:
            options["norm_layer"] = partial(nn.LayerNorm, eps=options.pop("norm_eps"))
        try:
            return timm.create_model(self.architecture, **arguments, **options)
        except (TypeError, RuntimeError, AssertionError) as error:
            raise ValueError(f"'{self.architecture}' cannot be built with these encoder_options ({error})") from error


PATHOLOGY_ENCODERS = {
    "uni": EncoderSpec(
        "vit_large_patch16_224",
        {"init_values": 1e-5},
        IMAGENET_MEAN,
        IMAGENET_DEVIATION,
        "MahmoodLab/UNI",
        "pytorch_model.bin",
        _NON_COMMERCIAL,
    ),
    "uni2": EncoderSpec(
        "vit_giant_patch14_224",
        {
            "embed_dim": 1536,
            "depth": 24,
            "num_heads": 24,
            "mlp_ratio": 5.33334,
            "swiglu": True,
            "init_values": 1e-5,
            "reg_tokens": 8,
            "no_embed_class": True,
        },
        IMAGENET_MEAN,
        IMAGENET_DEVIATION,
        "MahmoodLab/UNI2-h",
        "pytorch_model.bin",
        _NON_COMMERCIAL,
    ),
    "virchow2": EncoderSpec(
        "vit_huge_patch14_224",
        {"mlp_ratio": 5.3375, "swiglu": True, "init_values": 1e-5, "reg_tokens": 4},
        IMAGENET_MEAN,
        IMAGENET_DEVIATION,
        "paige-ai/Virchow2",
        "pytorch_model.bin",
        _NON_COMMERCIAL,
    ),
    "h-optimus-0": EncoderSpec(
        "vit_giant_patch14_reg4_dinov2",
        {"img_size": 224, "init_values": 1e-5},
        (0.707223, 0.578729, 0.703617),
        (0.211883, 0.230117, 0.177517),
        "bioptimus/H-optimus-0",
        "pytorch_model.bin",
        "gated; Apache 2.0",
    ),
    "phikon": EncoderSpec(
        "vit_base_patch16_224",
        mean=IMAGENET_MEAN,
        deviation=IMAGENET_DEVIATION,
        repository="owkin/phikon",
        terms="Owkin's licence, for non-commercial use only",
    ),
    "midnight": EncoderSpec(
        "vit_giant_patch14_dinov2",
        mean=(0.5, 0.5, 0.5),
        deviation=(0.5, 0.5, 0.5),
        repository="kaiko-ai/midnight",
        terms="MIT",
    ),
    "lunit": EncoderSpec(
        "vit_small_patch16_224",
        mean=(0.70322989, 0.53606487, 0.66096631),
        deviation=(0.21716536, 0.26081574, 0.20723464),
        repository="1aurent/vit_small_patch16_224.lunit_dino",
        terms="Lunit's licence, for non-commercial use only",
    ),
}


def pathology_encoder(name: str) -> EncoderSpec | None:
    """A pathology encoder by its short name, or by its repository, whose configuration alone may not build it."""
    wanted = (hub_repository(name) or name).lower()
    named = (spec for short, spec in PATHOLOGY_ENCODERS.items() if wanted in (short, str(spec.repository).lower()))
    return next(named, None)


def terms_of_weights(name: str) -> str:
    """The terms of an encoder's published weights, as its model card or timm gives them. Empty if neither does."""
    if spec := pathology_encoder(name):
        return spec.terms
    published = timm.get_pretrained_cfg(name)
    if not (published and published.license):
        return ""
    is_of_imagenet = re.search(r"in(1|12|21|22)k", published.tag or "")
    return published.license + (_OF_IMAGENET if is_of_imagenet else "")


def encoder_spec(
    name: str,
    options: Options | None = None,
    mean: Triple | None = None,
    deviation: Triple | None = None,
    repository: str | None = None,
) -> EncoderSpec:
    """The encoder that a network's arguments describe. They override what the name brings."""
    spec = pathology_encoder(name) or EncoderSpec(name)
    # timm downloads a configuration for names such as "hf-hub:...". `plan` has replaced those.
    if ":" in spec.architecture or not timm.is_model(spec.architecture):
        raise ValueError(
            f"there is no encoder '{name}'. Set encoder to one of {', '.join(PATHOLOGY_ENCODERS)} or to a name in "
            "timm, and encoder_weights to your file if you have one"
        )
    # Plans can come from strangers, and timm would unpickle a file that an option names, or download.
    if not all(isinstance(value, int | float) and "pretrained" not in key for key, value in (options or {}).items()):
        raise ValueError("encoder_options can hold only numbers, true and false, and nothing about pretrained weights")
    return replace(
        spec,
        options=spec.options | (options or {}),
        mean=mean or spec.mean,
        deviation=deviation or spec.deviation,
        repository=repository or spec.repository,
    )
