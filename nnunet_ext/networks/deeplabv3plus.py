"""DeepLabV3+ (Chen et al., 2018), from segmentation-models-pytorch, as the DANet paper sets it up."""

from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.batch_norm import separate_activations
from nnunet_ext.networks.blocks import ClassHeads

_OUTPUT_STRIDE = 16
_ATROUS_RATES = (6, 12, 18)


class DeepLabV3Plus(SegmentationNetwork):
    """DeepLabV3+ from random weights, with one output. `encoder` is a name from segmentation-models-pytorch."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        single_logit: bool = False,
        encoder: str = "tu-xception41",
        width: int = 256,
    ) -> None:
        # Imported here because it takes seconds, and every training and prediction imports this module.
        import segmentation_models_pytorch as smp

        super().__init__(stride=_OUTPUT_STRIDE, deep_supervision=deep_supervision)
        if width < 1 or ":" in encoder:
            raise ValueError("width must be 1 or more, and encoder a name such as tu-xception41")
        try:
            model = smp.DeepLabV3Plus(
                encoder,
                encoder_weights=None,
                encoder_output_stride=_OUTPUT_STRIDE,
                decoder_channels=width,
                decoder_atrous_rates=_ATROUS_RATES,
                in_channels=input_channels,
            )
        except (KeyError, RuntimeError, ValueError, AssertionError) as error:
            raise ValueError(
                f"there is no encoder '{encoder}' that can be dilated. Choose one such as tu-xception41 or resnet18"
            ) from error
        # The image-level branch has one value a channel, on which BatchNorm cannot train with one patch a GPU.
        model.decoder.aspp[0].convs[-1][2] = nn.GroupNorm(1, width)
        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.encoder, self.decoder = separate_activations(model.encoder), model.decoder
        self.heads = ClassHeads([width], num_classes, single_logit)

    def logits(self, image: Tensor) -> list[Tensor]:
        (coarse,) = self.heads(self.decoder(self.encoder(self.scale_input(image))))
        return [functional.interpolate(coarse, image.shape[2:], mode="bilinear")]
