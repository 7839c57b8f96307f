"""What the viewer's page may ask for. No address names a file: a slide is chosen by name, and a layer from a list."""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pandas as pd
import shapely
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from nnunet_ext.errors import FileError, some_of
from nnunet_ext.segmentation import result_folders as files
from nnunet_ext.slides.annotations.stamps import OBJECT_ID
from nnunet_ext.slides.geometry import Box
from nnunet_ext.storage.files import reuse_key
from nnunet_ext.viewer import tiles
from nnunet_ext.viewer.cohort import Cohort, ShownSlide
from nnunet_ext.viewer.layers import Layer, layers_of
from nnunet_ext.viewer.places import Place, places_of

_OBJECTS_A_PAGE = 100


def routes(cohort: Cohort) -> list[Route]:
    """The addresses that answer with the cohort's tables, outlines and tiles."""

    def about_slide(answer: Callable[[ShownSlide, Request], Response]) -> Callable[[Request], Response]:
        """A page names the version that it shows, and gets nothing of another, so that it cannot mix two results."""

        def respond(request: Request) -> Response:
            name = request.query_params.get("slide", "")
            shown = cohort.shown(name)
            _expect_version(shown, request.query_params.get("version", shown.version))
            try:
                return answer(shown, request)
            finally:
                _expect_version(shown, cohort.result_version(name))

        return respond

    def table(_: Request) -> Response:
        return JSONResponse({"title": cohort.folder.resolve().name, **_as_table(cohort.table())})

    return [
        Route("/versions", lambda request: _versions(cohort, request)),
        Route("/cohort", table),
        Route("/slide", about_slide(_description)),
        Route("/object/{number:int}", about_slide(_object)),
        Route("/objects", about_slide(_objects)),
        Route("/tile/{layer}/{halvings:int}/{column:int}/{row:int}", about_slide(_tile)),
    ]


def _expect_version(shown: ShownSlide, version: str) -> None:
    if version != shown.version:
        raise HTTPException(409, "The result of this slide has just been written again.")


def _versions(cohort: Cohort, request: Request) -> Response:
    """What an open page watches: the versions of the table and of a slide's result, and what keeps that from view."""
    result = problem = None
    if name := request.query_params.get("slide"):
        try:
            shown = cohort.shown(name)
            result, problem = shown.version, shown.scan.problem(look_again="look" in request.query_params)
        except FileError as error:
            problem = str(error)
    return JSONResponse({"table": cohort.table_version(), "result": result, "problem": problem})


def _as_rows(frame: pd.DataFrame) -> Any:
    return json.loads(frame.to_json(orient="records"))


def _as_table(frame: pd.DataFrame) -> dict[str, Any]:
    return {"columns": list(frame.columns), "rows": _as_rows(frame)}


def _whole(shown: ShownSlide) -> Box:
    facts = shown.result.summary.slide
    return Box(0, 0, facts.width, facts.height)


def _description(shown: ShownSlide, _: Request) -> Response:
    result, summary, whole = shown.result, shown.result.summary, _whole(shown)
    warnings = [*summary.all_warnings, *summary.scoring_warnings]
    if missing := summary.missing_files(result.folder):
        warnings.append(f"This result has lost its {some_of(missing)}. Name the slide in `segment` to make it again.")
    description = {
        "width": whole.width,
        "height": whole.height,
        "tileSide": tiles.TILE_SIDE,
        "halvings": tiles.max_halvings(whole),
        "mpp": result.level0.x,
        "origin": result.origin,
        # An object's number means the same for as long as this does.
        "numbering": reuse_key(summary.key, summary.files.get(files.MASK_FILE))[:6],
        "classes": [
            {"name": name, "label": label, "colour": result.colours[label]}
            for name, label in result.labels.items()
            if label
        ],
        "layers": [_described_layer(key, layer) for key, layer in layers_of(shown).items()],
        "places": [_described_place(place) for place in places_of(result)],
        "warnings": warnings,
    }
    return JSONResponse(description)


def _described_layer(key: str, layer: Layer) -> dict[str, Any]:
    scale = layer.scale and {
        "title": layer.scale.title,
        "steps": [*layer.scale.colours.items()],
        "fromMpp": layer.scale_from_mpp,
    }
    return {"key": key, "title": layer.title, "group": layer.group, "legend": [*layer.legend.items()], "scale": scale}


def _described_place(place: Place) -> dict[str, Any]:
    geometry = place.region.geometry
    return {
        "kind": place.kind,
        "name": place.region.name,
        "bounds": geometry.bounds,
        "rings": [ring.coords[:] for ring in shapely.get_rings(shapely.get_parts(geometry))],
        "figures": place.figures,
        "tables": place.tables,
    }


def _objects(shown: ShownSlide, request: Request) -> Response:
    """One page of a slide's objects, so that the browser never holds all.

    An address may come from another result, so a column or a page that this one lacks gives way to one that it has.
    """
    objects, asked = shown.objects, request.query_params
    column = asked["sort"] if asked.get("sort") in objects.columns else "id"
    names = [name for name, label in shown.result.labels.items() if label not in _hidden(request)]
    listed = objects[column][objects["class"].isin(names)]
    ranked = listed.sort_values(ascending="descending" not in asked, kind="stable")
    wanted = int(asked["page"]) if asked.get("page", "").isdecimal() else 0
    page = min(wanted, max(len(ranked) - 1, 0) // _OBJECTS_A_PAGE)
    start = page * _OBJECTS_A_PAGE
    rows = objects.loc[ranked.index[start : start + _OBJECTS_A_PAGE]]
    return JSONResponse({"sort": column, "page": page, "start": start, "total": len(ranked), **_as_table(rows)})


def _object(shown: ShownSlide, request: Request) -> Response:
    number = request.path_params["number"]
    if not (rows := _as_rows(shown.objects[shown.objects["id"] == number])):
        raise HTTPException(404, f"This slide has no object {number}.")
    return JSONResponse({"figures": rows[0], "rings": _rings(shown, number)})


def _rings(shown: ShownSlide, number: int) -> Any:
    """An object's rings in QuPath's pixels. We write one object a line, and a file that was saved again gives none."""
    with suppress(OSError, ValueError, LookupError), (shown.result.folder / files.OUTLINES_FILE).open("rb") as file:
        feature = json.loads(next(itertools.islice(file, number, None), b"").rstrip(b",\r\n"))
        if feature["properties"]["measurements"][OBJECT_ID] == number:
            return feature["geometry"]["coordinates"]
    return []


def _hidden(request: Request) -> set[int]:
    return {int(label) for label in request.query_params.getlist("hide") if label.isdecimal()}


def _tile(shown: ShownSlide, request: Request) -> Response:
    layer, halvings, column, row = (request.path_params[key] for key in ("layer", "halvings", "column", "row"))
    layers = layers_of(shown)
    if layer not in ("slide", *layers) or halvings > tiles.max_halvings(_whole(shown)):
        raise HTTPException(404)
    tile = tiles.Tile.at(_whole(shown), halvings, column, row)
    if tile.box.is_empty:
        raise HTTPException(404)
    if layer == "slide":
        return Response(tiles.slide_tile(shown, tile), media_type="image/jpeg")
    return Response(layers[layer].draw(tile, _hidden(request)), media_type="image/png")
