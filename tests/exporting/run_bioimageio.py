"""Validates a package and predicts tiles with bioimage.io's own library, in an environment that has it."""

import sys
from pathlib import Path

import numpy as np
from bioimageio import core
from bioimageio.core.digest_spec import create_sample_for_model

if __name__ == "__main__":
    package, tiles, output = map(Path, sys.argv[1:])
    summary = core.test_model(package / "rdf.yaml")
    assert summary.status == "passed", summary.format()
    model = core.load_description(package / "rdf.yaml")
    sample = create_sample_for_model(model, inputs={"image": np.load(tiles)})
    with core.create_prediction_pipeline(model) as pipeline:
        # Padding by the halo would move the windows.
        predicted = pipeline.predict_sample_without_blocking(sample, skip_input_padding=True, skip_output_cropping=True)
    np.save(output, predicted.members["probabilities"].data.values)
