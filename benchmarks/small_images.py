"""`segment` on many small images, through the command, against an earlier release in the folder BEFORE.

The images are EBHI-Seg's, of 224 pixels, and MODEL is an exported model. Each contestant first segments two images, so
that converting the model and compiling loops are not timed.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from commands import write_inputs
from measuring import alternating, cost_of, print_hardware

COMMAND = [sys.executable, "-P", "-c", "from nnunet_ext.cli.main import main; main()"]


def copy_for_both(model: Path, copy: Path) -> None:
    """Release 0.2.0 reads only cards of version 1, which later releases read too."""
    card = shutil.copytree(model, copy) / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"format_version": 1}))


def seconds(checkout: Path, root: Path) -> float:
    model, written = root / "model", root / "written"
    words = ["segment", root / "patches" / "images", "-m", model, "-o", written / "out", "--slide-mpp", 1]
    cost = cost_of([*COMMAND, *words], PYTHONPATH=checkout, nnUNet_results=written / "results")
    shutil.rmtree(written)
    return cost.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("before", type=Path)
    parser.add_argument("--images", type=int, default=600)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    checkouts = {"before": options.before.absolute(), "now": Path(__file__).absolute().parents[1]}
    os.environ.pop("OMP_NUM_THREADS", None)
    print_hardware()
    for count, rounds in ((2, 1), (options.images, options.rounds)):
        with tempfile.TemporaryDirectory() as name:
            write_inputs(Path(name), count)
            copy_for_both(options.model, Path(name) / "model")
            contestants = {title: partial(seconds, path, Path(name)) for title, path in checkouts.items()}
            before, now = alternating(contestants, rounds).values()
    print(f"{options.images} images: {before:.1f} s before, {now:.1f} s now, {before / now:.2f} times as fast")


if __name__ == "__main__":
    main()
