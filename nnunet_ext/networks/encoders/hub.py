"""Turns an `hf-hub:` name into plain arguments when plans are made, so that a saved model needs no network."""

from typing import Any

from nnunet_ext.errors import UserError
from nnunet_ext.networks.encoders.catalogue import Options
from nnunet_ext.storage.files import read_json
from nnunet_ext.storage.hub import from_hub

Json = dict[str, Any]


def arguments_of(repository: str) -> Json:
    """A network's `encoder...` arguments, from the repository's configuration in timm's or transformers' layout."""
    configuration = _fetch(repository, "config.json")
    try:
        if "architecture" in configuration:
            published = configuration.get("pretrained_cfg", configuration)
            architecture = configuration["architecture"]
            mean, deviation = published["mean"], published["std"]
            options = _numbers_in(configuration.get("model_args", {}), repository)
        else:
            architecture = "vit_base_patch16_224"
            options = _options_of_transformer(configuration, repository)
            preprocessing = _fetch(repository, "preprocessor_config.json")
            mean, deviation = preprocessing["image_mean"], preprocessing["image_std"]
    except KeyError as error:
        raise UserError(
            f"The configuration of {repository} lacks {error}. Set network.encoder to its architecture in timm, with "
            "encoder_weights, encoder_mean and encoder_deviation."
        ) from error
    return {
        "encoder": architecture,
        "encoder_options": options,
        "encoder_mean": mean,
        "encoder_deviation": deviation,
        "encoder_repository": repository,
    }


def _fetch(repository: str, name: str) -> Json:
    try:
        file = from_hub(repository, name)
    except Exception as error:  # The hub's and the HTTP libraries' errors share no base class.
        raise UserError(
            f"{name} of {repository} could not be fetched ({type(error).__name__}). Check the name. If the model is "
            f"gated, accept its licence at https://huggingface.co/{repository} and run `hf auth login`."
        ) from error
    return dict(read_json(file))


def _numbers_in(arguments: Json, repository: str) -> Options:
    """A timm model's arguments, without those of the classifier, which is not used."""
    unused = ("num_classes", "global_pool", "dynamic_img_size")
    options = {key: value for key, value in arguments.items() if key not in unused}
    if others := [key for key, value in options.items() if not isinstance(value, int | float)]:
        raise UserError(f"{repository} needs the arguments {', '.join(others)}, which are not numbers. Use another.")
    return options


def _options_of_transformer(configuration: Json, repository: str) -> Options:
    kind = configuration.get("model_type")
    if kind not in ("vit", "dinov2") or configuration.get("hidden_act", "gelu") != "gelu":
        raise UserError(f"{repository} is no model of timm's, and no plain ViT or DINOv2 ({kind}). Use another.")
    width = configuration["hidden_size"]
    options = {
        "img_size": configuration["image_size"],
        "patch_size": configuration["patch_size"],
        "embed_dim": width,
        "depth": configuration["num_hidden_layers"],
        "num_heads": configuration["num_attention_heads"],
        "qkv_bias": configuration.get("qkv_bias", True),
        "norm_eps": configuration["layer_norm_eps"],
    }
    if kind == "vit":
        return options | {"mlp_ratio": configuration["intermediate_size"] / width}
    options |= {"init_values": 1.0, "mlp_ratio": configuration["mlp_ratio"]}
    if configuration.get("use_swiglu_ffn"):
        # Two thirds of the plain layer's width, rounded up to eight, for each of the two halves.
        hidden = (int(width * configuration["mlp_ratio"] * 2 / 3) + 7) // 8 * 8
        options |= {"swiglu": True, "mlp_ratio": (2 * hidden + 0.5) / width}
    return options
