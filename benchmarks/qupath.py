"""How far the package for QuPath agrees with `predict`, which also splits objects and cleans up.

EXPORT is a folder from `export --qupath`. The IMAGES have the model's resolution.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import nnunet_ext


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    options = parser.parse_args()
    package = torch.jit.load(options.export / "qupath" / "weights.pt")
    predictor = nnunet_ext.load_model(options.export, exact=True, device="cpu")
    equal = pixels = 0
    for file in options.images:
        image = np.array(Image.open(file).convert("RGB"))
        with torch.no_grad():
            probabilities = package(torch.from_numpy(image).permute(2, 0, 1)[None].float())[0]
        labels = probabilities.argmax(0).numpy()
        equal += int(np.count_nonzero(labels == predictor.predict(image, mpp=predictor.mpp)))
        pixels += labels.size
    print(f"{equal / pixels:.2%} of the pixels of {len(options.images)} images have the same class")


if __name__ == "__main__":
    main()
