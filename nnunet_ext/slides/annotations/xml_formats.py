"""ASAP, ImageScope, HALO and Hamamatsu's NDPA, each known by its structure, since three share their root."""

import io
import re
from dataclasses import replace
from xml.etree.ElementTree import Element

from defusedxml import ElementTree
from shapely.geometry.base import BaseGeometry

from nnunet_ext.imaging.colours import Colour, as_colour
from nnunet_ext.slides.annotations.shapes import (
    MAX_NESTING,
    NO_AREA,
    UNCLASSIFIED,
    Annotations,
    cut_out,
    ellipse,
    open_line,
    outline,
    rectangle,
)
from nnunet_ext.slides.annotations.stamps import state_in_name

_ANALYSIS_LAYER = "3"
_DEFAULT_LAYER_NAME = re.compile(r"(Layer \d+)?", re.IGNORECASE)


def read_xml(text: str) -> Annotations:
    """Reads the XML of any of these programs, in its own coordinates."""
    root = _parse(text)
    children = {child.tag for child in root}
    if root.tag == "asap_annotations" and children <= {"annotations", "annotationgroups"}:
        return _read_asap(root)
    if root.tag == "annotations" and children == {"ndpviewstate"}:
        return _read_ndpa(root)
    layers = root.findall("annotation")
    if root.tag == "annotations" and (layers or not children) and all(map(_is_layer, layers)):
        return _read_layers(root)
    raise ValueError(f"its structure under <{root.tag}> is not that of ASAP, ImageScope, HALO or NDPA")


def _is_layer(element: Element) -> bool:
    """It has regions or, if nothing was drawn in it, at least the colour that both programs give a layer."""
    children = {child.tag for child in element}
    is_empty_layer = "linecolor" in element.attrib and children <= {"attributes", "plots"}
    return bool(children & {"regions", "region"}) or is_empty_layer


def _parse(text: str) -> Element:
    """With tags and attribute names in lower case, and without namespaces."""
    depth = 0
    for event, element in ElementTree.iterparse(io.StringIO(text.lstrip()), events=("start", "end")):
        depth += 1 if event == "start" else -1
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than {MAX_NESTING} levels")
        if event == "end":
            element.tag = element.tag.rpartition("}")[2].lower()
            element.attrib = {key.lower(): value.strip() for key, value in element.attrib.items()}
    return element


def _number(text: str) -> float:
    # These programs write a decimal comma on machines set to such a language.
    return float(text.replace(",", "."))


def _points(vertices: list[Element]) -> list[tuple[float, float]]:
    return [(_number(vertex.attrib["x"]), _number(vertex.attrib["y"])) for vertex in vertices]


def _read_asap(root: Element) -> Annotations:
    annotations = Annotations()
    for element in root.iter("annotation"):
        points = _points(sorted(element.iter("coordinate"), key=lambda vertex: int(vertex.get("order", 0))))
        kind = element.get("type", "").lower()
        geometry = rectangle(points) if kind == "rectangle" else outline(points)
        geometry = NO_AREA if kind in ("dot", "pointset", "measurement") else geometry
        name, title = element.get("partofgroup", "None"), element.get("name", "")
        annotations.add(name, geometry, title=title, draft=state_in_name(title, name, geometry))
    for group in root.iter("group"):
        annotations.note_colour(group.get("name", ""), as_colour(group.get("color")))
    return annotations


def _read_ndpa(root: Element) -> Annotations:
    """An outline without a title goes by its colour, which is then what tells the classes apart."""
    annotations = Annotations(origin="glass")
    for state in root:
        if (unit := _text(state, "coordformat") or "nanometers") != "nanometers":
            raise ValueError(f"its coordinates are in {unit}, not in nanometers")
        for element in state.iter("annotation"):
            name = _text(state, "title") or f"{UNCLASSIFIED} {element.get('color', '')}"
            annotations.add(name, _ndpa_geometry(element))
            annotations.note_colour(name, as_colour(element.get("color")))
    return annotations


def _text(parent: Element, tag: str) -> str:
    return (parent.findtext(tag) or "").strip()


def _ndpa_geometry(element: Element) -> BaseGeometry:
    if element.get("type") == "circle":
        x, y, radius = (_number(_text(element, tag)) for tag in ("x", "y", "radius"))
        return ellipse([(x - radius, y - radius), (x + radius, y + radius)])
    points = [(_number(_text(point, "x")), _number(_text(point, "y"))) for point in element.iter("point")]
    is_open = _text(element, "closed") == "0" and points[:1] != points[-1:]
    return open_line(points) if is_open else outline(points)


def _read_layers(root: Element) -> Annotations:
    """ImageScope and HALO share one layout: layers of regions, of which the negative ones are holes."""
    layers = [layer for layer in root.iter("annotation") if layer.get("type") != _ANALYSIS_LAYER]
    if root.find(".//region") is not None and not any(layer.find(".//region") is not None for layer in layers):
        raise ValueError("it holds only analysis layers, whose outlines have lost their holes")
    drawn = Annotations(mpp=_number(root.get("micronsperpixel") or "0") or None)
    if root.find(".//v") is not None:
        # HALO, whose vertices are <V>, counts from the scanned area.
        drawn.origin = "bounds"
    layer_of_shape: list[int] = []
    holes: dict[int, list[BaseGeometry]] = {}
    for number, layer in enumerate(layers):
        for region in layer.iter("region"):
            if region.get("negativeroa", "0").lower() in ("1", "true"):
                holes.setdefault(number, []).append(_region_geometry(region))
            else:
                own_name = layer.get("name") or f"Layer {layer.get('id', number + 1)}"
                name = _class_in(layer, region) or own_name
                drawn.add(name, _region_geometry(region), title=region.get("text", ""), layer=own_name)
                drawn.note_colour(name, _layer_colour(layer))
                if len(drawn.shapes) > len(layer_of_shape):
                    layer_of_shape.append(number)
    for number, exclusions in holes.items():
        # A layer of holes alone cuts the layers of its name or, if there are none, all others.
        own = [index for index, layer in enumerate(layer_of_shape) if layer == number]
        namesakes = [index for index, shape in enumerate(drawn.shapes) if shape.layer == layers[number].get("name")]
        cut = own or namesakes or range(len(drawn.shapes))
        remains = cut_out([drawn.shapes[index].geometry for index in cut], exclusions)
        for index, geometry in zip(cut, remains, strict=True):
            drawn.shapes[index] = replace(drawn.shapes[index], geometry=geometry)
    drawn.shapes = [shape for shape in drawn.shapes if shape.geometry.area > 0]
    return drawn


def _layer_colour(layer: Element) -> Colour | None:
    """A number as Windows packs it, with red in the lowest byte."""
    packed = layer.get("linecolor", "")
    colour = as_colour(int(packed)) if packed.isdecimal() else None
    return colour and colour[::-1]


def _class_in(layer: Element, region: Element) -> str:
    """What a person typed, which a name such as Layer 1 is not."""
    if not _DEFAULT_LAYER_NAME.fullmatch(layer.get("name", "")):
        return layer.attrib["name"]
    attribute = layer.find("attributes/attribute")
    name = "" if attribute is None else attribute.get("name", "")
    return region.get("text") or ("" if name == "Description" else name)


def _region_geometry(region: Element) -> BaseGeometry:
    points = _points([*region.iter("vertex"), *region.iter("v")])
    kind = region.get("type", "").lower()
    is_line = region.get("hasendcaps") == "1" and points[:1] != points[-1:]
    if kind in ("ruler", "pin") or region.get("geoshape", "").lower() == "points":
        return NO_AREA
    if is_line:
        return open_line(points)
    return {"1": rectangle, "rectangle": rectangle, "2": ellipse, "ellipse": ellipse}.get(kind, outline)(points)
