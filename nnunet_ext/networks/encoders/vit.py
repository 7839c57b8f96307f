"""A plain vision transformer as an encoder."""

import contextlib
import io
import math
import sys

from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.encoders.base import Encoder
from nnunet_ext.networks.encoders.catalogue import EncoderSpec
from nnunet_ext.networks.encoders.layouts import from_transformers
from nnunet_ext.networks.encoders.weights import refuse_misfit

TOKEN_STRIDE = 16


class ViT(Encoder):
    """Four layers of a timm ViT, each (batch, width, height / 16, width / 16)."""

    def __init__(self, spec: EncoderSpec, unit_rgb_input: bool, frozen: bool = True) -> None:
        model = spec.build(num_classes=0, dynamic_img_size=True)
        if not hasattr(model, "patch_embed") or len(getattr(model, "blocks", ())) < 4:
            raise ValueError(f"'{spec.architecture}' is not a plain ViT of four blocks or more")
        super().__init__(spec, model, unit_rgb_input, frozen)
        self.width: int = model.embed_dim
        self.patch: int = model.patch_embed.patch_size[0]
        depth = len(model.blocks)
        self.layers = [4, 11, 17, 23] if depth == 24 else [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
        self.widths, self.strides = [self.width] * 4, [TOKEN_STRIDE] * 4
        # These serve only the classifier, and DDP wants a gradient for all that is not frozen.
        for name, parameter in model.named_parameters():
            if name.startswith(("fc_norm.", "attn_pool.", "head")):
                parameter.requires_grad_(False)

    def maps(self, image: Tensor) -> list[Tensor]:
        if self.patch != TOKEN_STRIDE:
            size = [side // TOKEN_STRIDE * self.patch for side in image.shape[2:]]
            image = functional.interpolate(image, size, mode="bilinear")
        return self.model.forward_intermediates(image, indices=self.layers, norm=True, intermediates_only=True)

    def load(self, state: dict[str, Tensor]) -> None:
        """Loads weights in timm's, Meta's or the transformers layout."""
        state = from_transformers(state)
        wanted = self.model.state_dict()
        self._refuse_what_timm_would_adapt(state, wanted)
        with contextlib.redirect_stdout(io.StringIO()):
            converted = sys.modules[type(self.model).__module__].checkpoint_filter_fn(state, self.model)
        converted = {key: value for key, value in converted.items() if not key.startswith("head.")}
        refuse_misfit(converted, wanted)
        self.model.load_state_dict(converted)

    def _refuse_what_timm_would_adapt(self, state: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
        """timm resamples patches and position embeddings, and drops biases, all in silence."""
        patches = state.get("patch_embed.proj.weight")
        if patches is not None and patches.shape[2:] != (self.patch, self.patch):
            raise ValueError(f"its patches are {patches.shape[-1]} pixels wide, not {self.patch}")
        if "pos_embed" in state and "pos_embed" in wanted:
            # The root drops the few class and register tokens.
            given, needed = (math.isqrt(own["pos_embed"].shape[1]) * self.patch for own in (state, wanted))
            if given != needed:
                raise ValueError(
                    f"its position embedding is for images of {given} pixels, not {needed}, "
                    f"which needs network.encoder_options.img_size={given}"
                )
        has_biases = any(key.endswith("attn.qkv.bias") and value.any() for key, value in state.items())
        if has_biases and not any(key.endswith(("qkv.bias", "q_bias")) for key in wanted):
            raise ValueError("it has attention biases, for which timm's DINOv3 names end in _qkvb")
