"""UNet++ (Zhou et al., 2018), from segmentation-models-pytorch."""

from torch import Tensor

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.batch_norm import separate_activations
from nnunet_ext.networks.blocks import ClassHeads


class UNetPlusPlus(SegmentationNetwork):
    """UNet++ from random weights, with one output. `encoder` is a name from segmentation-models-pytorch."""

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        single_logit: bool = False,
        encoder: str = "resnet34",
        width: int = 16,
    ) -> None:
        # Imported here because it takes seconds, and every training and prediction imports this module.
        import segmentation_models_pytorch as smp

        super().__init__(stride=32, deep_supervision=deep_supervision)
        if width < 1 or ":" in encoder:
            raise ValueError("width must be 1 or more, and encoder a name such as resnet34")
        widths = [width * factor for factor in (16, 8, 4, 2, 1)]
        try:
            model = smp.UnetPlusPlus(encoder, encoder_weights=None, decoder_channels=widths, in_channels=input_channels)
        except (KeyError, RuntimeError) as error:
            raise ValueError(f"there is no encoder '{encoder}'. Choose one such as resnet34 or resnet50") from error
        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.encoder, self.decoder = separate_activations(model.encoder), model.decoder
        self.heads = ClassHeads([width], num_classes, single_logit)

    def logits(self, image: Tensor) -> list[Tensor]:
        return self.heads(self.decoder(self.encoder(self.scale_input(image))))
