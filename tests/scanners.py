"""Small files in scanners' own formats."""

import imagecodecs
import numpy as np
import tifffile
import zarr
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pylibCZIrw import czi


def write_leica(path, pixels, origin, side=1024):
    """At 1 um/px, with `pixels` scanned at `origin` on a glass of `side` pixels."""

    def image(directory, size, extent, offset):
        return (
            f'<image><pixels><dimension sizeX="{size[0]}" sizeY="{size[1]}" r="0" ifd="{directory}"/></pixels>'
            f'<view sizeX="{extent[0]}000" sizeY="{extent[1]}000" offsetX="{offset[0] * 1000}" '
            f'offsetY="{offset[1] * 1000}"/><scanSettings><objectiveSettings><objective>20</objective>'
            "</objectiveSettings><illuminationSettings><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )

    size = pixels.shape[1::-1]
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{side}000" sizeY="{side}000">{image(0, (256, 256), (side, side), (0, 0))}'
        f"{image(1, size, size, origin)}</collection></scn>"
    )
    options = {"tile": (128, 128), "compression": "zlib", "metadata": None}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as file:
        file.write(np.full((256, 256, 3), 243, np.uint8), description=description, **options)
        file.write(pixels, resolution=(1e4, 1e4), resolutionunit="CENTIMETER", **options)
    return path


def write_hamamatsu(path, pixels, mpp, centre_offset):
    """`centre_offset` is in nanometres from the centre of the glass."""
    tags = [(65420, "I", 1, 1), (65421, "f", 1, 20.0), (65424, "i", 1, 0)]
    tags += [(code, "i", 1, offset) for code, offset in zip((65422, 65423), centre_offset, strict=True)]
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path,
        pixels,
        compression="jpeg",
        compressionargs={"level": 98},
        rowsperstrip=len(pixels),
        resolution=(1e4 / mpp, 1e4 / mpp),
        resolutionunit="CENTIMETER",
        metadata=None,
        extratags=tags,
    )
    return path


def write_aperio(path, levels, empty):
    """At 1 um/px, in JPEG tiles of 64 pixels. `empty` has a (level, number) for each tile that is left without data."""
    with tifffile.TiffWriter(path) as file:
        for level, pixels in enumerate(levels):
            tiles = [
                b"" if (level, number) in empty else imagecodecs.jpeg8_encode(tile, level=95, subsampling="444")
                for number, tile in enumerate(tiles_of(pixels, 64).values())
            ]
            options = {"tile": (64, 64), "compression": "jpeg", "subsampling": (1, 1), "metadata": None}
            file.write(iter(tiles), shape=pixels.shape, dtype=np.uint8, description="Aperio |MPP = 1", **options)
    return path


def tiles_of(pixels, side):
    """By their (left, top), row by row, and padded to their full size."""
    padded = np.pad(pixels, [(0, -pixels.shape[0] % side), (0, -pixels.shape[1] % side), (0, 0)], mode="edge")
    corners = [(left, top) for top in range(0, len(padded), side) for left in range(0, padded.shape[1], side)]
    return {(left, top): padded[top : top + side, left : left + side].copy() for left, top in corners}


def write_dicom(folder, pixels, edit=None, **options):
    """A series of two levels and a label, at 1 um/px. `edit` can change each file's data before it is saved."""
    folder.mkdir(parents=True, exist_ok=True)
    series = uid.generate_uid()
    images = {
        "level-0": (pixels, "VOLUME"),
        "level-1": (pixels[::2, ::2], "VOLUME"),
        "label": (pixels[:16, :16], "LABEL"),
    }
    for name, (image, kind) in images.items():
        data = dicom_image(image, round(len(pixels) / len(image)), **options)
        data.SeriesInstanceUID, data.ImageType = series, ["ORIGINAL", "PRIMARY", kind, "NONE"]
        if edit:
            edit(data)
        data.save_as(folder / f"{name}.dcm", enforce_file_format=True)
    return folder


def dicom_image(pixels, mpp, colours="RGB", syntax=uid.ExplicitVRLittleEndian, encode=np.ndarray.tobytes, keep=None):
    """`encode` turns an RGB tile into a frame. With `keep`, only the tiles at those (left, top) are stored."""
    data, tiles = Dataset(), tiles_of(pixels, min(128, max(pixels.shape)))
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = syntax
    data.SOPClassUID, data.SOPInstanceUID = uid.VLWholeSlideMicroscopyImageStorage, uid.generate_uid()
    data.TotalPixelMatrixRows, data.TotalPixelMatrixColumns = pixels.shape[:2]
    data.Rows, data.Columns, data.SamplesPerPixel = tiles[0, 0].shape
    data.BitsAllocated, data.BitsStored, data.HighBit, data.PixelRepresentation = 8, 8, 7, 0
    data.PhotometricInterpretation, data.PlanarConfiguration = colours, 0
    data.SharedFunctionalGroupsSequence = items(PixelMeasuresSequence=items(PixelSpacing=[0.001 * mpp] * 2))
    data.DimensionOrganizationType = "TILED_SPARSE" if keep else "TILED_FULL"
    if keep:
        tiles = {corner: tiles[corner] for corner in keep if corner in tiles} or tiles
        positions = (
            items(ColumnPositionInTotalImagePixelMatrix=left + 1, RowPositionInTotalImagePixelMatrix=top + 1)
            for left, top in tiles
        )
        data.PerFrameFunctionalGroupsSequence = [items(PlanePositionSlideSequence=each)[0] for each in positions]
    frames = [bytes(encode(tile)) for tile in tiles.values()]
    data.NumberOfFrames = len(frames)
    data.add_new("PixelData", "OB", encapsulate(frames) if syntax.is_encapsulated else b"".join(frames))
    return data


def items(**elements):
    """A DICOM sequence of one item."""
    item = Dataset()
    item.update(elements)
    return [item]


def write_zeiss(path, scenes):
    """At 1 um/px, by Zeiss's own writer, with the scenes side by side."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with czi.create_czi(str(path)) as file:
        for number, pixels in enumerate(scenes):
            file.write(np.ascontiguousarray(pixels[..., ::-1]), location=(1000 * number, 0), scene=number)
        file.write_metadata(scale_x=1e-6, scale_y=1e-6)
    return path


def write_ome_zarr(path, pixels, mpp=1.0, unit="micrometer", version="0.5", order="cyx", steps=(1,), **multiscale):
    """A level for each of `steps`. `mpp` is in `unit`, as one number or as (x, y)."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    sizes, datasets = dict(zip("xy", np.broadcast_to(mpp, 2).tolist(), strict=True)), []
    for level, step in enumerate(steps):
        stored = np.einsum(f"tzyxc->{order}", pixels[None, None, ::step, ::step])
        chunks = [128 if axis in "xy" else 1 for axis in order]
        group.create_array(str(level), shape=stored.shape, dtype=stored.dtype, chunks=chunks)[:] = stored
        scale = [sizes[axis] * step if axis in sizes else 1.0 for axis in order]
        datasets.append({"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]})
    axes = [
        {"name": axis, "type": {"t": "time", "c": "channel"}.get(axis, "space")}
        | ({"unit": unit} if unit and axis in sizes else {})
        for axis in order
    ]
    multiscale = {"axes": axes, "datasets": datasets} | multiscale
    describe_zarr(group, {"multiscales": [multiscale if version == "0.5" else multiscale | {"version": version}]})
    return path


def describe_zarr(group, metadata):
    group.attrs.update({"ome": {"version": "0.5"} | metadata} if group.metadata.zarr_format == 3 else metadata)
