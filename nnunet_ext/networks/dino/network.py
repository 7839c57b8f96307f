"""Dino-UNet (Gao et al., 2025) and Dino-NestedUNet."""

from collections.abc import Sequence
from types import SimpleNamespace

from torch import Tensor, nn

from nnunet_ext.networks.base import SegmentationNetwork
from nnunet_ext.networks.blocks import ClassHeads
from nnunet_ext.networks.dino.encoder import DinoEncoder
from nnunet_ext.networks.encoders.catalogue import Options, Triple, encoder_spec
from nnunet_ext.networks.encoders.vit import ViT
from nnunet_ext.networks.nested_unet import NestedDecoder


class DinoUNet(SegmentationNetwork):
    """A timm ViT, frozen by default, with an adapter, under nnU-Net's plain decoder. It has one output.

    The ViT is random until `load_pretrained` is called or a state dict is loaded.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        single_logit: bool = False,
        encoder: str = "vit_small_patch16_dinov3.lvd1689m",
        encoder_weights: str | None = None,
        encoder_options: Options | None = None,
        encoder_mean: Triple | None = None,
        encoder_deviation: Triple | None = None,
        encoder_repository: str | None = None,
        frozen: bool = True,
        width: int = 32,
        prior_width: int = 64,
        rank: int = 256,
        drop_path: float = 0.3,
    ) -> None:
        super().__init__(stride=32, deep_supervision=deep_supervision)
        if min(width, prior_width, rank) < 1 or not 0 <= drop_path < 1:
            raise ValueError("width, prior_width and rank must be 1 or more, and drop_path from 0 to below 1")
        self.encoder_weights = encoder_weights
        widths = [width, 2 * width, 4 * width, 8 * width]
        is_unit_rgb = unit_rgb_input and input_channels == 3
        spec = encoder_spec(encoder, encoder_options, encoder_mean, encoder_deviation, encoder_repository)
        vit = ViT(spec, is_unit_rgb, frozen)
        self.encoder = DinoEncoder(vit, input_channels, widths, prior_width, rank, drop_path)
        self.decoder = self.build_decoder(widths)
        self.heads = ClassHeads([width], num_classes, single_logit)

    def build_decoder(self, widths: Sequence[int]) -> nn.Module:
        """nnU-Net's own decoder, without its heads. It takes maps from fine to coarse, and gives the finest."""
        # Imported here, so that the other networks need only torch and timm.
        from dynamic_network_architectures.building_blocks.unet_decoder import UNetDecoder

        skips = SimpleNamespace(
            output_channels=list(widths),
            strides=[2] * len(widths),
            kernel_sizes=[3] * len(widths),
            conv_op=nn.Conv2d,
            conv_bias=True,
            norm_op=nn.InstanceNorm2d,
            norm_op_kwargs={"eps": 1e-5, "affine": True},
            dropout_op=None,
            dropout_op_kwargs=None,
            nonlin=nn.LeakyReLU,
            nonlin_kwargs={"inplace": True},
        )
        decoder = UNetDecoder(skips, num_classes=1, n_conv_per_stage=2, deep_supervision=False)
        decoder.seg_layers = nn.ModuleList([nn.Identity()])
        return decoder

    def load_pretrained(self) -> None:
        self.encoder.vit.load_pretrained(self.encoder_weights)

    def encoder_parameters(self) -> list[nn.Parameter]:
        return list(self.encoder.vit.parameters())

    def logits(self, image: Tensor) -> list[Tensor]:
        return self.heads(self.decoder(self.encoder(image)))


class DinoNestedUNet(DinoUNet):
    """The same encoder under a nested dense decoder."""

    def build_decoder(self, widths: Sequence[int]) -> nn.Module:
        return NestedDecoder(widths)
