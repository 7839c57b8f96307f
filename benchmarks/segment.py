"""The memory and scaling of `segment`, with a stand-in network that marks dark pixels and costs almost nothing."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from measuring import MPP, cost_of, print_hardware, write_tissue_pyramid

SPECK_SIDE = 8192


def segment_with_stand_in(slide: Path, output: Path, mpp: float, smoothing: int) -> None:
    # Imported here, since a child process is charged with the memory of its parent.
    import torch
    from torch.nn import functional

    from nnunet_ext.inference.backend import Backend
    from nnunet_ext.inference.engines.torch_engine import TorchEngine
    from nnunet_ext.models.card import ModelCard
    from nnunet_ext.runtime.devices import reuse_freed_memory
    from nnunet_ext.segmentation.extraction import segment_slide
    from nnunet_ext.segmentation.tasks import Method, SlideTask
    from nnunet_ext.slides.geometry import Resolution
    from nnunet_ext.slides.inputs import SlideFile

    class StandIn(torch.nn.Module):
        def forward(self, windows: torch.Tensor) -> torch.Tensor:
            green = functional.interpolate(functional.avg_pool2d(windows[:, 1:2], smoothing), scale_factor=smoothing)
            return torch.cat([torch.zeros_like(green), 40 * (0.37 - green)], dim=1)

    card = ModelCard(
        name="stand-in",
        dataset="none",
        labels={"background": 0, "dark": 1},
        mpp=(mpp, mpp),
        patch_size=(256, 256),
        normalization=("RGBTo01Normalization",) * 3,
        normalize_without_black=[False] * 3,
        intensities={str(channel): {} for channel in range(3)},
        mirror_axes=[],
        architecture={},
        folds=["0"],
    )
    reuse_freed_memory(torch.device("cpu"))
    backend = Backend([TorchEngine(StandIn(), torch.device("cpu"))], torch.device("cpu"), batch_size=2)
    method = Method(card=card, digest="", mpp=Resolution(mpp, mpp), cleanup=card.shipped_cleanup)
    segment_slide(
        SlideTask(SlideFile.at(slide), output.name, Resolution(MPP, MPP), output, method),
        lambda: backend,
    )


def write_specks(path: Path, a_side: int) -> Path:
    pixels, step = np.full((SPECK_SIDE, SPECK_SIDE, 3), (225, 150, 200), np.uint8), SPECK_SIDE // a_side
    for row, column in np.ndindex(4, 4):
        pixels[row : a_side * step : step, column : a_side * step : step] = (90, 40, 150)
    tifffile.imwrite(
        path, pixels, tile=(256, 256), compression="zlib", resolution=(1e4 / MPP,) * 2, resolutionunit=3, metadata=None
    )
    return path


def measure(title: str, slide: Path, mpp: float, smoothing: int) -> None:
    output = slide.parent / "out" / slide.stem
    cost = cost_of([sys.executable, __file__, slide, output, mpp, smoothing])
    summary = json.loads((output / "summary.json").read_text())
    work = sum(value for key, value in summary["timings"].items() if key.endswith("seconds"))
    print(
        f"{title}: {summary['tissue_area_mm2']:.1f} mm2 of tissue, {summary['classes']['dark']['lesions']:,} objects, "
        f"{work:.1f} s after start-up, peak {cost.megabytes:.0f} MB"
    )


def main() -> None:
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        for side in (31_623, 100_000):
            measure(f"{side:,} pixels a side", write_tissue_pyramid(Path(name) / f"{side}.tif", side, side // 2), 1, 16)
        for a_side in (10, 317, 1000):
            measure(f"{a_side**2:,} specks", write_specks(Path(name) / f"specks{a_side}.tif", a_side), MPP, 1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        segment_with_stand_in(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
    else:
        main()
