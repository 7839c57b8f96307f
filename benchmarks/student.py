"""A square of colon at 40x from file to tables with a student.

With --dataset, it is also compared with stock nnU-Net on a part of it. That U-Net is the one that nnU-Net planned for
the dataset, with its default overlap and mirroring and one fold. Its weights are random, which changes no timing. It
gets pixels in memory and writes nothing.
"""

import argparse
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

from measuring import COMMAND, MPP, alternating, cost_of, gland_tissue, print_hardware, timed, write_tissue_pyramid


def stock_seconds_a_pixel(dataset: int) -> float:
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    from nnunet_ext.datasets import folders

    folder = folders.root(folders.PREPROCESSED) / folders.dataset_name(dataset)
    plans, description = (
        PlansManager(str(folder / "nnUNetPlans.json")),
        json.loads((folder / "dataset.json").read_text()),
    )
    configuration, outputs = plans.get_configuration("2d"), len(description["labels"])
    network = nnUNetTrainer.build_network_architecture(plans, configuration, 3, outputs, False)
    predictor = nnUNetPredictor(perform_everything_on_device=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.manual_initialization(network, plans, configuration, None, description, "nnUNetTrainer", (0, 1))
    height, width = configuration.patch_size
    image = torch.rand(3, 1, height, width)
    seconds = alternating({"": timed(lambda: predictor.predict_sliding_window_return_logits(image))}, 3)[""]
    # On a slide, each window advances by half its height and half its width.
    return seconds / (height * width / 4)


def seconds(student: Path, slide: Path) -> float:
    output = slide.with_name("out")
    shutil.rmtree(output, ignore_errors=True)
    cost = cost_of([COMMAND, "segment", slide, "-m", student, "-o", output])
    summary = json.loads((output / slide.stem / "summary.json").read_text())
    objects = sum(each["lesions"] for each in summary["classes"].values())
    print(f"{slide.stem}: {cost.seconds:.1f} s, {cost.megabytes:.0f} MB, {objects:,} objects", flush=True)
    print(f"  {summary['timings']}")
    return cost.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", type=Path)
    parser.add_argument("--dataset", type=int, help="the teacher's")
    parser.add_argument("--millimetres", type=float, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_hardware()
    side = round(1000 * options.millimetres / MPP)
    with tempfile.TemporaryDirectory() as name:
        small, large = (
            write_tissue_pyramid(Path(name) / f"{title}.tif", length, length, gland_tissue())
            for title, length in (("small", 2048), ("large", side))
        )
        # This has the model converted, once.
        seconds(options.student, small)
        (median,) = alternating({"segment": partial(seconds, options.student, large)}, options.rounds).values()
        mask = json.loads((large.with_name("out") / large.stem / "summary.json").read_text())["mask"]
    print(f"The median is {median:.1f} s")
    if options.dataset:
        stock = stock_seconds_a_pixel(options.dataset) * mask["width"] * mask["height"]
        print(f"Stock nnU-Net, scaled from one window: {stock:.0f} s, {stock / median:.0f} times as long")


if __name__ == "__main__":
    main()
