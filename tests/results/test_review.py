import numpy as np
import shapely

from nnunet_ext.slides.annotations.reading import read_outlines
from tests.one_slide import segmenting, slide_folder
from tests.pyramids import GLASS, NORMAL, TUMOUR, painted_slide


def places(workspace):
    return [shape.geometry for shape in read_outlines(workspace.root / "out" / "a" / "review.geojson").shapes]


def test_places_to_review_are_where_the_model_is_unsure_whatever_the_blocks(workspace):
    pixels = painted_slide([(100, 100, 100)], (1024, 768), 32)
    halfway = (np.mean([GLASS, NORMAL], axis=0) + TUMOUR) / 2
    pixels[500:550, 700:750] = pixels[200:240, 600:640] = halfway
    slide_folder(workspace, pixels)
    workspace.ext(*segmenting(workspace))
    first, second, *others = found = places(workspace)
    assert first.union(second).contains(shapely.MultiPoint([(725, 525), (620, 220)]))
    assert not any(place.intersects(shapely.box(90, 90, 210, 210)) for place in others)
    assert shapely.union_all(found).area == sum(place.area for place in found)

    (workspace.root / "out").rename(workspace.root / "first")
    workspace.ext(*segmenting(workspace, "--block-size", 256))
    assert places(workspace) == found
