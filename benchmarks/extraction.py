"""Clean-up, outlines, measurements and their files on one core, for glands and for nuclei.

The labels are real masks with borders, side by side, and `segment` gets them from a stand-in for the network. What is
timed is all that follows the last window.
"""

import argparse
import itertools
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import alternating, print_hardware, real_data, write_tissue_pyramid
from PIL import Image
from pipeline import seconds, write_model

# The files of true masks, the width of their borders in pixels, and the clean-up's areas in pixels.
KINDS = {"glands": ("glas/train_*_anno.png", 6, 800), "nuclei": ("monuseg-train/masks/*", 2, 30)}
_PIECE = 400


def mosaic(kind: str, side: int) -> np.ndarray:
    from nnunet_ext.objects.borders import with_borders

    pattern, width, _ = KINDS[kind]
    pieces = []
    for file in sorted(real_data().glob(pattern))[:30]:
        objects = np.asarray(Image.open(file)).astype(np.int32)[: _PIECE - 2, : _PIECE - 2]
        pieces.append(np.pad(with_borders((objects > 0).astype(np.uint8), objects, 1, width), 1))
    count, endless = -(-side // _PIECE), itertools.cycle(piece for piece in pieces if piece.shape == (_PIECE, _PIECE))
    return np.block([[next(endless) for _ in range(count)] for _ in range(count)])[:side, :side]


def time_extraction(kind: str, slide: Path) -> float:
    import nnunet_ext
    from nnunet_ext.inference import streaming
    from nnunet_ext.inference.backend import Backend

    labels = np.load(slide.with_name(f"{kind}.npy"))

    def predict(stream: Any, *_: object, **__: object) -> Any:
        smooth = np.asarray(Image.effect_noise((len(labels) // 16,) * 2, 12).resize(labels.shape)) + np.uint8(30)
        stream.planes.labels.write(stream.frame.box, labels)
        stream.planes.confidence.write(stream.frame.box, smooth * (labels > 0))
        return streaming.Progress()

    streaming.SlideStream.run = predict  # type: ignore[method-assign,assignment]
    engine: Any = type("Engine", (), {"name": "nothing"})
    Backend.for_model = lambda _, device, *__: Backend([engine], device, 8)  # type: ignore[method-assign]
    area, output = KINDS[kind][2] / 4, tempfile.mkdtemp(dir=slide.parent)
    result = nnunet_ext.segment(slide, slide.with_name("model"), output, min_size=area, max_hole=area, device="cpu")
    assert not result.failures, result.failures
    print(len(result.results.objects), "objects", file=sys.stderr)
    return result.summaries["slide"]["timings"]["output_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--side", type=int, default=12_000, help="of the mask")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time", choices=list(KINDS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time:
        print(time_extraction(options.time, options.path))
        return
    print_hardware()
    with tempfile.TemporaryDirectory() as name:
        slide = write_tissue_pyramid(Path(name) / "slide.tif", 2 * options.side, 2 * options.side)
        write_model(slide.with_name("model"), has_borders=True)
        for kind in KINDS:
            np.save(slide.with_name(f"{kind}.npy"), mosaic(kind, options.side))
            (median,) = alternating({kind: partial(seconds, 1, kind, slide, __file__)}, options.rounds).values()
            print(f"{kind}: {median:.1f} s, {options.side**2 / 1e6 / median:.0f} million pixels a second")


if __name__ == "__main__":
    main()
