"""Any timm model that gives maps at several scales, as an encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.batch_norm import separate_activations
from nnunet_ext.networks.encoders.base import Encoder
from nnunet_ext.networks.encoders.catalogue import EncoderSpec
from nnunet_ext.networks.encoders.weights import refuse_misfit, without_classifier


class PyramidEncoder(Encoder):
    """A timm model's stages down to `coarsest` stride, of which those down to `frozen_stride` do not learn."""

    def __init__(
        self, spec: EncoderSpec, unit_rgb_input: bool, frozen: bool, coarsest: int, frozen_stride: int
    ) -> None:
        strides = spec.build(features_only=True).feature_info
        stages = [index for index in strides.out_indices if strides[index]["reduction"] <= coarsest]
        if not stages:
            raise ValueError(f"'{spec.architecture}' has no maps at a stride of {coarsest} or less")
        model = spec.build(features_only=True, out_indices=stages)
        super().__init__(spec, separate_activations(model), unit_rgb_input, frozen)
        self.widths, self.strides = model.feature_info.channels(), model.feature_info.reduction()
        published = model.pretrained_cfg
        self.fixed_size = published["input_size"][1:] if published.get("fixed_input_size") else None
        self.channels_come_last = getattr(model, "output_fmt", "") == "NHWC"
        if not frozen:
            self._freeze_early_and_unused_layers(frozen_stride)

    def maps(self, image: Tensor) -> list[Tensor]:
        if self.fixed_size:
            image = functional.interpolate(image, self.fixed_size, mode="bilinear")
        maps = self.model(image)
        return [features.permute(0, 3, 1, 2) for features in maps] if self.channels_come_last else list(maps)

    def _freeze_early_and_unused_layers(self, frozen_stride: int) -> None:
        """Finds the layers by following gradients, since timm's families name them differently."""
        parameters = list(self.model.parameters())

        def behind(maps: Sequence[Tensor]) -> list[bool]:
            if not maps:
                return [False] * len(parameters)
            sums = [features.sum() for features in maps]
            found = torch.autograd.grad(sums, parameters, retain_graph=True, allow_unused=True)
            return [gradient is not None for gradient in found]

        self.eval()
        with torch.enable_grad():
            maps = self.maps(torch.zeros(1, 3, 64, 64))
            early = [features for features, stride in zip(maps, self.strides, strict=True) if stride <= frozen_stride]
            for parameter, is_used, is_early in zip(parameters, behind(maps), behind(early), strict=True):
                parameter.requires_grad_(is_used and not is_early)
        self.train()

    def load(self, state: dict[str, Tensor]) -> None:
        """Loads the stages that are kept. The weights must still fit the whole model."""
        whole = self.spec.build(num_classes=0)
        state = without_classifier(state, whole.pretrained_cfg)
        refuse_misfit(state, whole.state_dict())
        by_name = {_plain_name(key): value for key, value in (whole.state_dict() | state).items()}
        self.model.load_state_dict({key: by_name[_plain_name(key)] for key in self.model.state_dict()})


def _plain_name(key: str) -> str:
    """timm's feature extractors wrap a model, or flatten it so that stages.0 becomes stages_0."""
    return key.replace("_", ".").removeprefix("model.").removeprefix("body.")
