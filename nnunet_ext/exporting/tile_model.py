"""A whole model as one TorchScript module, for programs that can only hand it a tile and draw what comes back.

It does for one tile what `windows.Blender` and the thresholds do, in the part of Python that TorchScript compiles.
"""

import math
import warnings
import zipfile
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnunet_ext.errors import FileError
from nnunet_ext.inference.engines.graphs import is_faithful, random_windows, relative_difference
from nnunet_ext.inference.windows import window_weights
from nnunet_ext.models.card import ModelCard
from nnunet_ext.models.model import Model
from nnunet_ext.slides.geometry import LEVEL_TOLERANCE

_WITHOUT_QUPATH = "Export it without --qupath, and give QuPath the outlines.geojson that `segment` writes."


def tile_mpp(card: ModelCard) -> float:
    """The side of the square pixels that a `TileModel` takes, in micrometres."""
    assert card.mpp
    return min(card.mpp)


class _Normalizer(nn.Module):
    """nnU-Net's scheme for one channel of a window."""

    def __init__(self, scheme: str, intensities: dict[str, float]) -> None:
        super().__init__()
        self.scheme = scheme
        keys = ("percentile_00_5", "percentile_99_5", "mean", "std")
        self.low, self.high, self.mean, self.deviation = (float(intensities.get(key, 0)) for key in keys)

    def forward(self, values: Tensor) -> Tensor:
        if self.scheme == "RGBTo01Normalization":
            return values / 255
        if self.scheme == "ZScoreNormalization":
            return (values - values.mean()) / values.std(unbiased=False).clamp_min(1e-8)
        if self.scheme == "RescaleTo01Normalization":
            return (values - values.min()) / (values.max() - values.min()).clamp_min(1e-8)
        if self.scheme == "CTNormalization":
            return (values.clamp(self.low, self.high) - self.mean) / max(self.deviation, 1e-8)
        return values


class TileModel(nn.Module):
    """Takes RGB of 0 to 255 as (batch, 3, height, width), and gives a probability for each of `card.classes`.

    The highest is the class that the pixel has under the model's thresholds. The `networks` only ever get windows of
    the size that they were traced and validated with, so a tile may have any size.
    """

    weights: Tensor
    offsets: Tensor

    def __init__(self, card: ModelCard, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        assert card.mpp
        self.networks = nn.ModuleList(networks)
        self.normalizers = nn.ModuleList(
            _Normalizer(scheme, card.intensities.get(str(channel), {}))
            for channel, scheme in enumerate(card.normalization)
        )
        self.height, self.width = card.patch_size
        self.overlap = float(card.prediction.overlap)
        mirrored = card.mirror_axes if card.prediction.mirror else []
        self.mirrors_rows, self.mirrors_columns = 0 in mirrored, 1 in mirrored
        shares = (tile_mpp(card) / side for side in card.mpp)
        self.x_share, self.y_share = (1.0 if 1 / share - 1 <= LEVEL_TOLERANCE else share for share in shares)
        self.classes, self.has_borders, self.has_types = len(card.classes), card.has_borders, bool(card.typed_cores)
        self.has_regions = bool(card.region_labels)
        self.outputs_by_label = sorted(range(len(card.output_labels)), key=card.output_labels.__getitem__)
        offsets = card.cleanup_in_pixels(card.shipped_cleanup, card.resolution).offsets(card.output_labels)
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.float32)[:, None, None])
        weights = window_weights(self.height, self.width, self.overlap, torch.device("cpu"))
        self.register_buffer("weights", weights.clone())

    def forward(self, tiles: Tensor) -> Tensor:
        size = [tiles.shape[2], tiles.shape[3]]
        own = [max(1, int(size[0] * self.y_share + 0.5)), max(1, int(size[1] * self.x_share + 0.5))]
        logits = torch.stack([self._blended(tile) for tile in _resized(tiles.float(), own).unbind()])
        return self._class_logits(_resized(logits, size) - self.offsets).softmax(1)

    def _blended(self, tile: Tensor) -> Tensor:
        """A tile that is smaller than a window lies in the middle of one."""
        rows, columns = min(tile.shape[1], self.height), min(tile.shape[2], self.width)
        above, before = (self.height - rows) // 2, (self.width - columns) // 2
        margins = [before, self.width - columns - before, above, self.height - rows - above]
        weights = self.weights[above : above + rows, before : before + columns]
        sums = tile.new_zeros([self.offsets.shape[0], tile.shape[1], tile.shape[2]])
        total = torch.zeros_like(tile[0])
        for top in _starts(tile.shape[1], self.height, self.overlap):
            for left in _starts(tile.shape[2], self.width, self.overlap):
                window = self._normalized(tile[:, top : top + rows, left : left + columns])
                logits = self._mean_of_folds(functional.pad(window, margins)[None])[0]
                logits = logits[:, above : above + rows, before : before + columns]
                sums[:, top : top + rows, left : left + columns].add_(logits * weights)
                total[top : top + rows, left : left + columns].add_(weights)
        blend = sums / total
        if self.has_types:
            blend = torch.cat([blend[:1] + blend[1 : self.classes].amax(0), blend[1:]])
        return blend

    def _normalized(self, window: Tensor) -> Tensor:
        channels: list[Tensor] = []
        for normalizer in self.normalizers:
            channels.append(normalizer(window[len(channels)]))
        return torch.stack(channels)

    def _mean_of_folds(self, window: Tensor) -> Tensor:
        flips: list[list[int]] = []
        if self.mirrors_rows:
            flips.append([2])
        if self.mirrors_columns:
            flips.append([3])
        if len(flips) == 2:
            flips.append([2, 3])
        folds: list[Tensor] = []
        for network in self.networks:
            views = [network(window)]
            for flip in flips:
                views.append(network(window.flip(flip)).flip(flip))
            logits = torch.stack(views).mean(0)
            folds.append(logits - logits[:, 1 : self.classes].amax(1, keepdim=True) if self.has_types else logits)
        return torch.stack(folds).mean(0)

    def _class_logits(self, logits: Tensor) -> Tensor:
        if self.has_regions:
            # A later region paints over an earlier one, so only the last that holds is left with a lead above 0.
            leads, later = [logits[:, -1]], logits[:, -1]
            for output in range(logits.shape[1] - 2, -1, -1):
                leads.insert(0, torch.minimum(logits[:, output], -later))
                later = torch.maximum(later, logits[:, output])
            return torch.stack([-later] + [leads[output] for output in self.outputs_by_label], 1) / 2
        if self.has_borders:
            # The sum of a core's and a border's probabilities could beat a background that beats both.
            return torch.cat([logits[:, :1], torch.maximum(logits[:, 1 : self.classes], logits[:, self.classes :])], 1)
        return logits


def _starts(length: int, side: int, overlap: float) -> list[int]:
    """Where the windows along one axis begin, spaced evenly."""
    if length <= side:
        return [0]
    steps = math.ceil((length - side) / (side * (1 - overlap)))
    return [int(round((length - side) / steps * step)) for step in range(steps + 1)]  # noqa: RUF046 (a float there)


def _resized(maps: Tensor, size: list[int]) -> Tensor:
    if maps.shape[2] == size[0] and maps.shape[3] == size[1]:
        return maps
    return functional.interpolate(maps, size, mode="bilinear", antialias=True)


def write_tile_model(model: Model, networks: Sequence[nn.Module], file: Path, example: Tensor) -> Tensor:
    """Writes a model's `TileModel` as TorchScript, and returns what that file makes of the `example` tiles.

    It refuses unless that is what the `networks` themselves give.
    """
    card = model.card
    if any(card.normalize_without_black) and "ZScoreNormalization" in card.normalization:
        raise FileError(
            model.folder, f"is normalised without its black margins, which a tile does not show. {_WITHOUT_QUPATH}"
        )
    # TorchScript is deprecated, and tracing warns of every size that it takes for fixed.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        try:
            traced = [torch.jit.trace(network, random_windows(card, 1), check_trace=False) for network in networks]
            _save(torch.jit.script(TileModel(card, traced).eval()), file)
            result: Tensor = torch.jit.load(file)(example)
        except Exception as error:  # Torch's tracer and compiler raise errors of many unrelated types.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
            raise FileError(model.folder, f"cannot be traced as TorchScript ({cause}). {_WITHOUT_QUPATH}") from error
        difference = relative_difference(result.numpy(), TileModel(card, networks)(example).numpy())
    if not is_faithful(difference):
        raise FileError(
            model.folder, f"cannot be traced: its TorchScript differs from torch by {difference:.2g}. {_WITHOUT_QUPATH}"
        )
    return result


def _save(module: torch.jit.ScriptModule, file: Path) -> None:
    """Without the records for debugging, which hold this machine's paths."""
    whole = BytesIO()
    torch.jit.save(module, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))
