"""Validates and runs a package with bioimage.io's own library, in an environment that has nothing of ours.

Takes the package's folder, a file of tiles and the file that is to get the output.
"""

import sys
from pathlib import Path

import numpy as np
from bioimageio.core import create_prediction_pipeline, load_model_description, test_model
from bioimageio.core.digest_spec import create_sample_for_model

package, tiles, output = map(Path, sys.argv[1:])
summary = test_model(package / "rdf.yaml")
print(summary.format())
assert summary.status == "passed"
model = load_model_description(package / "rdf.yaml")
sample = create_sample_for_model(model, inputs={"image": np.load(tiles)})
with create_prediction_pipeline(model) as pipeline:
    # It would otherwise mirror the tile out by the halo.
    result = pipeline.predict_sample_without_blocking(sample, skip_input_padding=True, skip_output_cropping=True)
np.save(output, result.members["probabilities"].data.to_numpy())
