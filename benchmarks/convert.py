"""`convert slides` against a plain OpenSlide and Pillow loop and TIAToolbox, and its memory and scaling.

Each contestant writes the same tiles, and is timed as a whole process. Ours also finds tissue and writes labels.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import COMMAND, MPP, Cost, cost_of, print_hardware, write_tissue_pyramid

PLAIN_LOOP = """
import sys, openslide
slide, folder, tile = openslide.OpenSlide(sys.argv[1]), sys.argv[2], int(sys.argv[3])
for y in range(0, slide.dimensions[1], tile):
    for x in range(0, slide.dimensions[0], tile):
        slide.read_region((x, y), 0, (tile, tile)).convert("RGB").save(f"{folder}/{x}_{y}.png")
"""
TIATOOLBOX = """
import sys
from tiatoolbox.tools.patchextraction import SlidingWindowPatchExtractor
from tiatoolbox.utils.misc import imwrite
tile = int(sys.argv[3])
for number, patch in enumerate(SlidingWindowPatchExtractor(sys.argv[1], patch_size=(tile, tile), stride=(tile, tile))):
    imwrite(f"{sys.argv[2]}/{number}.png", patch)
"""


def annotated_slide(folder: Path, side: int) -> Path:
    ring = [[side * x, side * y] for x, y in ((0.1, 0.2), (0.7, 0.1), (0.6, 0.8), (0.2, 0.6), (0.1, 0.2))]
    slide = write_tissue_pyramid(folder / "slide.tif", side, side)
    slide.with_suffix(".geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    return slide


def ours(slide: Path, output: Path, *options: object) -> Cost:
    command = [
        COMMAND,
        "convert",
        "slides",
        slide.parent,
        "-d",
        1,
        "--mpp",
        MPP,
        "--label",
        "unclassified=1",
        "--test-only",
    ]
    return cost_of([*command, *options], nnUNet_raw=output, nnUNet_preprocessed="", nnUNet_results="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiatoolbox", metavar="PYTHON", help="the Python of an environment that has TIAToolbox")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tile", type=int, default=1024)
    parser.add_argument("--side", type=int, default=14336)
    options = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        root, tiles = Path(name), (options.side // options.tile) ** 2
        slide, output = annotated_slide(root / "speed", options.side), root / "output"
        peers = {"plain loop": (sys.executable, PLAIN_LOOP)} | (
            {"TIAToolbox": (options.tiatoolbox, TIATOOLBOX)} if options.tiatoolbox else {}
        )
        seconds: dict[str, list[float]] = {}
        for _ in range(options.rounds):
            for contestant in ("nnunet-ext", *peers):
                output.mkdir()
                if contestant in peers:
                    python, script = peers[contestant]
                    cost = cost_of([python, "-c", script, slide, output, options.tile])
                else:
                    cost = ours(slide, output, "--tile", options.tile, "--grid-tiles", 0)
                if len([path for path in output.rglob("*.png") if path.parent.name != "labelsTs"]) != tiles:
                    sys.exit(f"{contestant} did not write {tiles} tiles")
                seconds.setdefault(contestant, []).append(cost.seconds)
                shutil.rmtree(output)
        for contestant, times in seconds.items():
            ratio = statistics.median(times) / statistics.median(seconds["nnunet-ext"])
            print(f"{contestant}: {tiles / statistics.median(times):.1f} tiles/s, {ratio:.1f} times our time")

        small, large = annotated_slide(root / "small", 16384), annotated_slide(root / "large", 52224)
        for slide, count in ((small, 200), (large, 200), (large, 400), (large, 800)):
            cost = ours(slide, output, "--grid-tiles", count)
            print(f"{slide.parent.name} slide, {count} tiles: {cost.seconds:.1f} s, peak {cost.megabytes:.0f} MB")
            shutil.rmtree(output)


if __name__ == "__main__":
    main()
