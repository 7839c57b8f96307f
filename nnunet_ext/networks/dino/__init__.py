"""Dino-UNet and Dino-NestedUNet: two decoders on one frozen-ViT encoder."""
