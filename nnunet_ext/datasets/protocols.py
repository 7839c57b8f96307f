"""How a cohort is cut into tiles and split: our own rules for tiles, and the protocols of two papers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nnunet_ext.errors import UserError


@dataclass(frozen=True)
class TileRules:
    """How a slide is cut into tiles. Datasets store these under the fields' names.

    A `grid_limit` of 0 keeps the whole grid. `whole_only` drops tiles that the slide's edge cuts off. With `guided`
    there is no grid, and the sampled tiles are scored.
    """

    side: int = 1024
    grid_limit: int = 100
    sampled_limit: int = 100
    least_tissue: float = 0.01
    whole_only: bool = False
    guided: bool = False


@dataclass(frozen=True)
class PaperProtocol:
    """How a paper cut, filtered, split and scored its cohorts. `name` is what `--protocol` takes and datasets store."""

    name: str
    paper: str
    tiles: TileRules
    # A paper that sets the resolution leaves no choice of tiles either.
    mpp: float | None = None
    filters_quality: bool = False
    splits_by_case: bool = False
    test_share: float = 0.2
    # Without a share, what the test set leaves is cross-validated.
    validation_share: float | None = None
    # Whether its tables have means over the test tiles, and not over the folds.
    averages_over_tiles: bool = False
    # How it read Camelyon16.
    keeps_scan_resolution: bool = False
    uses_only_tumour_slides: bool = False
    takes_unmarked_for_background: bool = False

    @property
    def fixes_tiles(self) -> bool:
        return self.mpp is not None

    def tile_rules(self, given: Mapping[str, Any], mpp: float | None, mines: bool) -> TileRules:
        """The paper's tiles with the fields that the user has `given`. Refuses options that contradict the paper."""
        option, side = f"--protocol {self.name}", self.tiles.side
        if self.fixes_tiles and (given or mpp):
            raise UserError(f"{option} fixes the resolution and the tiles. Leave out those options, or the protocol.")
        if given.get("side", side) != side:
            raise UserError(f"{option} has tiles of {side} pixels. Leave out --tile, or the protocol.")
        if self.tiles.guided and ("grid_limit" in given or given.get("sampled_limit") == 0 or mines):
            raise UserError(
                f"{option} has no grid: it trains on and scores tiles that follow the outlines. Leave out "
                "--grid-tiles and --mine, and give their number with --sampled-tiles."
            )
        return replace(self.tiles, **given)

    def image_side(self, given: int | None = None) -> int:
        """The side that images which are already cut are resized to. Refuses another `--size`."""
        side = self.tiles.side
        if given not in (None, side):
            raise UserError(f"--protocol {self.name} resizes to {side} pixels. Leave out --size or --protocol.")
        return side


HTNET = PaperProtocol(
    "htnet",
    "HT-Net",
    TileRules(side=256, grid_limit=0, sampled_limit=0, least_tissue=0.7, whole_only=True),
    mpp=0.97,
    filters_quality=True,
    splits_by_case=True,
    takes_unmarked_for_background=True,
)
DINO = PaperProtocol(
    "dino",
    "Dino-NestedUNet",
    TileRules(side=1024, guided=True),
    validation_share=0.1,
    averages_over_tiles=True,
    keeps_scan_resolution=True,
    uses_only_tumour_slides=True,
)
PROTOCOLS = {protocol.name: protocol for protocol in (HTNET, DINO)}
