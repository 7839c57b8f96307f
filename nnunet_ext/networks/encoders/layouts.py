"""Renames the weights of a ViT or DINOv2 from the transformers library's layout to timm's."""

import re

import torch
from torch import Tensor

_RENAMED = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^layernorm", "norm"),
    (r"^encoder\.layer", "blocks"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.attention\.query", "attn.qkv"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)
_UNUSED = re.compile(r"^(pooler|classifier)\.|mask_token|attention\.attention\.(key|value)\.")


def from_transformers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under timm's names. Those that are not in the transformers layout are returned as they are."""
    if not any(key.endswith("embeddings.patch_embeddings.projection.weight") for key in state):
        return state
    state = {re.sub(r"^(vit|dinov2)\.", "", key): value for key, value in state.items()}
    converted = {}
    for key, value in state.items():
        if _UNUSED.search(key):
            continue
        if ".query." in key:  # timm keeps queries, keys and values in one matrix.
            value = torch.cat([state[key.replace("query", part)] for part in ("query", "key", "value")])
        for pattern, replacement in _RENAMED:
            key = re.sub(pattern, replacement, key)
        converted[key] = value
    return converted
