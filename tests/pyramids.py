"""Slides and annotation files, built in code."""

import json

import numpy as np
import tifffile
from PIL import Image, ImageDraw

GLASS, NORMAL, TUMOUR = (243, 243, 243), (225, 150, 200), (90, 40, 150)


def write_pyramid(path, pixels, mpp=0.5, downsamples=(1, 4), pad_to=1, ome=False, tile=128):
    """Lossless. With `pad_to`, levels are padded as Camelyon16's are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_rgb = pixels.ndim == 3
    with tifffile.TiffWriter(path, ome=ome) as file:
        for downsample in downsamples:
            height, width = (side // downsample for side in pixels.shape[:2])
            level = np.asarray(Image.fromarray(pixels).reduce(downsample))[:height, :width]
            options = {"tile": (tile, tile), "compression": "zlib", "compressionargs": {"level": 1}}
            options["photometric"] = "rgb" if is_rgb else "minisblack"
            if downsample > 1:
                level = np.pad(level, [(0, -height % pad_to), (0, -width % pad_to), (0, 0)][: level.ndim])
                file.write(level, subfiletype=1, metadata=None, **options)
            elif ome:
                sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
                file.write(level, subifds=len(downsamples) - 1, metadata=sizes, **options)
            else:
                resolution = {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"} if mpp else {}
                file.write(level, metadata=None, **resolution, **options)
    return path


def square(left, top, side):
    return [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]


def painted_slide(lesions=(), size=(640, 512), margin=64, seed=0):
    """Textured tissue on glass, in which each (left, top, side) of `lesions` is dark."""
    picture = Image.new("RGB", size, GLASS)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((margin, margin, size[0] - margin - 1, size[1] - margin - 1), NORMAL)
    for left, top, side in lesions:
        draw.rectangle((left, top, left + side - 1, top + side - 1), TUMOUR)
    pixels = np.array(picture)
    pixels[..., 1] -= np.random.default_rng(seed).integers(4, size=pixels.shape[:2], dtype=np.uint8)
    return pixels


def write_asap(path, outlines):
    """`outlines` are (group, points)."""
    body = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        + "".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(points))
        + "</Coordinates></Annotation>"
        for group, points in outlines
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>")
    return path


def write_geojson(path, outlines):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[*points, points[0]]]},
            "properties": {"classification": {"name": name}},
        }
        for name, points in outlines
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path
