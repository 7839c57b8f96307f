"""Reading a 40x JPEG slide at 0.5 um, and the whole of `segment` with a network that costs almost nothing.

Each run has a process of its own, on one core or on two. It first segments a small slide, so that imports are not
timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import MPP, alternating, print_hardware, write_tissue_pyramid


def reading(slide: Path) -> Callable[[], object]:
    from nnunet_ext.slides.geometry import Resolution
    from nnunet_ext.slides.reader import Slide

    opened = Slide(slide)
    frame = opened.frame_at(Resolution(0.5, 0.5), Resolution(MPP, MPP))
    return lambda: [opened.read(frame, block).shape for block in frame.box.tiles(2048)]


def segmenting(slide: Path) -> Callable[[], object]:
    import torch

    from nnunet_ext import segment
    from nnunet_ext.inference.backend import Backend

    # Enlarges 16 values to 256 linearly.
    stretch = np.stack([np.interp((np.arange(256) - 7.5) / 16, range(16), row) for row in np.eye(16)]).astype("f4")

    def engine(windows: torch.Tensor) -> torch.Tensor:
        """Marks what is dark at a sixteenth of the size, which gives smooth outlines of a gland's size."""
        green = np.einsum("nyaxb->nyx", windows.numpy()[:, 1, ::4, ::4].reshape(-1, 16, 4, 16, 4).copy()) / 16
        logits = np.zeros((len(windows), 2, 256, 256), np.float32)
        np.matmul(stretch.T @ (40 * (0.37 - green)), stretch, out=logits[:, 1])
        return torch.from_numpy(logits)

    def run(file: Path) -> None:
        segment([file], slide.with_name("model"), Path(tempfile.mkdtemp(dir=slide.parent)))

    stand_in: Any = engine
    stand_in.name = "nothing"
    Backend.for_model = lambda *_, **__: Backend([stand_in], torch.device("cpu"), 8)  # type: ignore[method-assign]
    run(slide.with_name("small.tif"))
    return partial(run, slide)


def write_model(folder: Path, has_borders: bool = False) -> None:
    """A card of windows of 256 pixels at 0.5 um. Its network is never run."""
    from nnunet_ext.models.weights import save_weights
    from nnunet_ext.networks import HTNet

    folder.mkdir()
    save_weights(HTNet(3, 2 + has_borders, width=4), folder / "fold_0.safetensors")
    network = {
        "network_class_name": "nnunet_ext.networks.HTNet",
        "arch_kwargs": {"width": 4},
        "_kw_requires_import": [],
    }
    card: dict[str, Any] = {
        "name": "stand-in",
        "dataset": "none",
        "labels": {"background": 0, "dark": 1} | ({"border": 2} if has_borders else {}),
        "has_borders": has_borders,
        "folds": ["0"],
    }
    card |= {"mpp": [0.5, 0.5], "patch_size": [256, 256], "mirror_axes": [], "architecture": network}
    card |= {"normalization": ["RGBTo01Normalization"] * 3, "normalize_without_black": [False] * 3}
    (folder / "model.json").write_text(json.dumps(card | {"intensities": {channel: {} for channel in "012"}}))


def seconds(cores: int, work: str, slide: Path, script: str = __file__) -> float:
    chosen = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = ["taskset", "-c", chosen, sys.executable, script, "--time", work, str(slide)]
    # The stand-in multiplies small matrices, for which the threads of OpenBLAS would only spin.
    environment = os.environ | {"OMP_NUM_THREADS": str(cores), "OPENBLAS_NUM_THREADS": "1"}
    return float(subprocess.check_output(command, env=environment).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--side", type=int, default=20_000, help="of the slide, which is all tissue")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--reading", action="store_true", help="time only the reading")
    parser.add_argument("--time", choices=["reading", "segmenting"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        work, started = {"reading": reading, "segmenting": segmenting}[options.time](options.path), time.perf_counter()
        work()
        print(time.perf_counter() - started)
        return
    print_hardware()
    contestants = {"on one core": 1, "on two": 2}
    windows = (options.side / 2 / 192) ** 2
    with tempfile.TemporaryDirectory() as name:
        slide = write_tissue_pyramid(Path(name) / "slide.tif", options.side, options.side)
        write_tissue_pyramid(slide.with_name("small.tif"), 2048, 2048)
        write_model(slide.with_name("model"))
        task = "reading" if options.reading else "segmenting"
        runs = {title: partial(seconds, cores, task, slide) for title, cores in contestants.items()}
        medians = alternating(runs, options.rounds)
    for title, median in medians.items():
        print(f"{task}: {title}: {median:.1f} s, {windows / median:.0f} windows a second")
    one, two = medians.values()
    print(f"Two cores are {one / two:.2f} times as fast as one")


if __name__ == "__main__":
    main()
