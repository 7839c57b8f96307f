import json

import numpy as np
import pytest
from scipy import ndimage
from skimage import measure

from nnunet_ext.evaluation.camelyon16 import LesionHits, froc_sensitivities, match_detections
from nnunet_ext.imaging.classes import ClassMap
from nnunet_ext.slides.annotations.shapes import Annotations, Shape, outline
from nnunet_ext.slides.geometry import Box, Frame
from nnunet_ext.slides.labelling import Labelling
from nnunet_ext.slides.labels import SlideLabels
from tests.pyramids import square

NOTHING = np.empty((0, 3))


def labels_of(tumours, exclusions=()):
    named = [("t", each) for each in tumours] + [("Exclusion", each) for each in exclusions]
    return SlideLabels(
        Labelling.drawn(Annotations([Shape(name, outline(points)) for name, points in named]), ClassMap.parse(["t=1"]))
    )


def test_the_lesion_rules_take_every_slide_for_0_243_micrometres():
    truth = labels_of(
        [square(4000, 4000, 2400), square(6560, 4000, 2400), square(16000, 16000, 400), square(4000, 16000, 2000)]
    )
    detections = np.array([(0.6, 4400, 4400), (0.9, 8000, 3920), (0.99, 16200, 16200), (0.7, 12000, 12000)])
    # The first two merge, a point 20 um off still hits, isolated cells count nowhere, and the last is missed.
    hits = match_detections(detections, truth, Box(0, 0, 20000, 20000))
    assert (hits.lesions, hits.false_positives) == ([0.9, 0], [0.7])


def test_froc():
    slides = [LesionHits([0.9, 0.6, 0.3, 0], [0.7, 0.5]), LesionHits([], [0.4, 0.35])]
    assert froc_sensitivities(slides) == [0.25, 0.5, 0.5, 0.75, 0.75, 0.75]
    # With no 0 among the probabilities, the script never tries the lowest as a threshold.
    assert froc_sensitivities([LesionHits([0.9, 0.3], [])]) == [0.5] * 6
    assert froc_sensitivities([LesionHits([0.9, 0.3], [], has_isolated_cells=True)]) == [1] * 6


@pytest.mark.parametrize("name", ["Tumor_001", "Tumor_088"])
def test_real_outlines_give_the_lesions_of_the_challenges_method(real_data, name):
    polygons = json.loads((real_data / f"camelyon16/polygons/{name}.json").read_text())
    truth = labels_of(*([each["vertices"] for each in polygons[kind]] for kind in ("positive", "negative")))
    right, bottom = np.max([lesion.bounds[2:] for lesion in truth.objects], axis=0).astype(int) // 32 + 20
    level5 = Frame(right, bottom, 32, 32)
    distances = ndimage.distance_transform_edt(truth.rasterize(level5, level5.box) != 1)
    parts = measure.regionprops(measure.label(ndimage.binary_fill_holes(distances < 75 / (0.243 * 64)), connectivity=2))
    expected = sum(part.axis_major_length >= 275 / (0.243 * 32) for part in parts)
    assert len(match_detections(NOTHING, truth, Box(0, 0, 32 * right, 32 * bottom)).lesions) == expected > 0
