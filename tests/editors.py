"""Stand-ins for QuPath and ASAP: what each keeps, drops and rounds when a person edits a model's outlines."""

import json
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import shapely


@dataclass(frozen=True)
class Drawn:
    """An object in an editor."""

    kind: str
    geometry: shapely.Geometry
    name: str | None = None
    measurements: dict | None = None

    def edited(self, geometry):
        """QuPath clears an object's measurements on every edit."""
        return replace(self, geometry=geometry, measurements=None)

    def bare(self):
        """As after merging or splitting, which makes a new object."""
        return Drawn(self.kind, self.geometry)


def reviewed(left, top, width, height=None):
    return Drawn("Reviewed", shapely.box(left, top, left + width, top + (height or width)))


def disc(x, y, radius):
    return shapely.Point(x, y).buffer(radius, quad_segs=5)


def open_in_qupath(result):
    objects = []
    for feature in json.loads((result / "outlines.geojson").read_text())["features"]:
        properties, geometry = feature["properties"], shapely.geometry.shape(feature["geometry"])
        objects.append(
            Drawn(properties["classification"]["name"], geometry, properties["name"], properties["measurements"])
        )
    return objects


def open_in_asap(result):
    """Holes are outlines of their own."""
    objects = []
    for element in ElementTree.parse(result / "outlines.xml").iter("Annotation"):
        points = [(float(each.get("X")), float(each.get("Y"))) for each in element.iter("Coordinate")]
        objects.append(Drawn(element.get("PartOfGroup"), shapely.Polygon(points), element.get("Name")))
    return objects


def save_from_qupath(path, objects):
    """Returns the objects as they were saved."""
    objects = [replace(each, geometry=_rounded(each.geometry, 2)) for each in objects]
    features = []
    for each in objects:
        properties = {"name": each.name, "classification": {"name": each.kind}, "measurements": each.measurements}
        properties = {"objectType": "annotation"} | {key: value for key, value in properties.items() if value}
        features.append({"type": "Feature", "geometry": each.geometry.__geo_interface__, "properties": properties})
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".geojson").write_text(json.dumps(features, indent=1))
    return objects


def save_from_asap(path, objects):
    """It has neither holes nor parts. Old versions keep six digits, which on a large slide are whole pixels."""
    saved, root = [], ElementTree.Element("ASAP_Annotations")
    annotations = ElementTree.SubElement(root, "Annotations")
    for each in objects:
        for part in shapely.get_parts(each.geometry):
            ring = _rounded(part.exterior, 0)
            saved.append(replace(each, geometry=shapely.make_valid(shapely.Polygon(ring), method="structure")))
            name = each.name or f"Annotation {len(saved)}"
            element = ElementTree.SubElement(
                annotations, "Annotation", Name=name, Type="Polygon", PartOfGroup=each.kind
            )
            for order, (x, y) in enumerate(ring.coords[:-1]):
                ElementTree.SubElement(element, "Coordinate", Order=str(order), X=str(x), Y=str(y))
    path.parent.mkdir(exist_ok=True)
    ElementTree.ElementTree(root).write(path.with_suffix(".xml"))
    return saved


def _rounded(geometry, digits):
    return shapely.transform(geometry, lambda points: points.round(digits))
