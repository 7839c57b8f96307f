"""Validates and runs a package with bioimage.io's own library, in an environment that has nothing of ours.

Takes the package's folder, a file of tiles and the file that is to get the output.
"""

import sys
from pathlib import Path

import numpy as np
from bioimageio.core import load_model_description, predict, test_model

package, tiles, output = map(Path, sys.argv[1:])
summary = test_model(package / "rdf.yaml")
print(summary.format())
assert summary.status == "passed"
result = predict(model=load_model_description(package / "rdf.yaml"), inputs={"image": np.load(tiles)})
np.save(output, result.members["probabilities"].data.to_numpy())
