"""HT-Net and its ablations (sections 2.1 to 2.4 and 3.3 of the paper)."""

from typing import Literal

from torch import Tensor, nn

from nnunet_ext.networks.base import SegmentationNetwork, input_scaling
from nnunet_ext.networks.blocks import SqueezeExcitation, double_conv
from nnunet_ext.networks.htnet.branch import Branch, auxiliary_head
from nnunet_ext.networks.htnet.decoder import Decoder
from nnunet_ext.networks.htnet.fusion import AdaptiveFusion
from nnunet_ext.networks.htnet.hmsa import HMSA


class HTNet(SegmentationNetwork):
    """A head branch for background and a tail branch for foreground, fused under one decoder.

    Under deep supervision the full variant returns the logits, the head's background logit at 1/8, and
    the tail's foreground logits at 1, 1/2, 1/4 and 1/8. The ablations have no auxiliary heads.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        deep_supervision: bool = False,
        unit_rgb_input: bool = False,
        variant: Literal["full", "dual-se-hmsa", "dual-se", "unet"] = "full",
        width: int = 64,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(stride=16, deep_supervision=deep_supervision)
        if width < 4 or width % 4:
            raise ValueError(f"width must be a multiple of 4, such as {max(4, width + -width % 4)}")
        widths = [width, 2 * width, 4 * width, 8 * width]
        downward = widths[::-1]
        self.scale_input = input_scaling(input_channels, unit_rgb_input)
        self.tail: Branch | None = None
        self.bottleneck: nn.Module
        if variant == "unet":
            self.head = Branch(input_channels, widths, nn.Identity, residual=False)
            self.bottleneck = double_conv(8 * width, 16 * width)
            self.decoder = Decoder(16 * width, downward, downward, downward, num_classes)
        else:
            self.head = Branch(input_channels, widths, SqueezeExcitation, residual=False)
            attention = SqueezeExcitation if variant == "dual-se" else HMSA
            self.tail = Branch(input_channels, widths, attention, residual=True)
            self.bottleneck = AdaptiveFusion(8 * width, dropout)
            skips = [2 * channels for channels in downward]
            outputs = [channels // 2 for channels in downward]
            self.decoder = Decoder(8 * width, downward, skips, outputs, num_classes)
        self.head_auxiliary = auxiliary_head(8 * width) if variant == "full" else None
        self.tail_auxiliaries = nn.ModuleList(map(auxiliary_head, widths if variant == "full" else []))

    def logits(self, image: Tensor) -> list[Tensor]:
        image = self.scale_input(image)
        branches = [self.head(image)] if self.tail is None else [self.head(image), self.tail(image)]
        outputs = [self.decoder(self.bottleneck(*(maps[-1] for maps in branches)), branches)]
        if self.deep_supervision and self.head_auxiliary is not None:
            head, tail = branches
            outputs.append(self.head_auxiliary(head[3]))
            outputs += [auxiliary(tail[scale]) for scale, auxiliary in enumerate(self.tail_auxiliaries)]
        return outputs
