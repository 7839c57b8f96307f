import http.client
import io
import json
import shutil
import socket
from urllib.parse import urlsplit

import numpy as np
import pytest
import tifffile
from PIL import Image

import nnunet_ext
from tests.pyramids import TUMOUR, painted_slide, square, write_geojson, write_pyramid
from tests.stand_ins import write_model


def get(viewer, route, host=None, with_token=True):
    address = urlsplit(viewer.url)
    connection = http.client.HTTPConnection(address.netloc)
    connection.request("GET", (address.path if with_token else "/") + route, headers={"Host": host or address.netloc})
    with connection.getresponse() as response:
        answer = response.status, response.read()
    connection.close()
    return answer


def tile(viewer, route):
    status, content = get(viewer, f"tile/{route}")
    assert status == 200, content
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGBA")).astype(int)


@pytest.fixture
def results(workspace):
    root = workspace.root
    write_pyramid(root / "slides" / "s.tif", painted_slide([(100, 100, 80), (520, 300, 40)]))
    write_geojson(root / "slides" / "s.geojson", [("tumor", square(120, 100, 80))])
    options = {"annotations": root / "slides", "probabilities": True, "exact": True}
    nnunet_ext.segment(root / "slides", write_model(root / "m"), root / "out", **options)
    return root / "out"


def test_each_layer_lies_where_the_slide_has_it(results):
    with nnunet_ext.view(results, browser=False) as viewer:
        assert np.abs(tile(viewer, "slide/0/1/0?slide=s")[320, 28, :3] - TUMOUR).max() < 8
        for route, box in {
            "prediction/0/1/0": (8, 300, 48, 340),
            "prediction/1/0/0": (50, 50, 280, 170),
            "reference/0/0/0": (120, 100, 200, 180),
            "errors/0/0/0": (100, 100, 200, 180),
        }.items():
            assert Image.fromarray(tile(viewer, f"{route}?slide=s")[..., 3] > 0).getbbox() == box, route
        errors = tile(viewer, "errors/0/0/0?slide=s")[140]
        assert [errors[x, 3] and errors[x, :3].tolist() for x in (110, 150, 190)] == [[255, 100, 0], 0, [0, 125, 125]]
        layers = {layer["key"]: layer for layer in json.loads(get(viewer, "slide?slide=s")[1])["layers"]}
        assert list(dict(layers["errors"]["legend"])) == ["false positive", "false negative"]
        assert not tile(viewer, "prediction/0/0/0?slide=s&hide=1")[..., 3].any()
        objects = json.loads(get(viewer, "objects?slide=s&sort=area_um2")[1])
        assert [row["area_um2"] for row in objects["rows"]] == [400, 1600]


def test_it_answers_only_this_machine_with_the_token_and_only_of_the_cohort(results, workspace):
    shutil.copytree(results / "s", workspace.root / "other")
    (results / "linked").symlink_to(workspace.root / "other")
    with nnunet_ext.view(results, browser=False) as viewer:
        assert viewer.url.startswith("http://127.0.0.1:")
        assert get(viewer, "")[0] == get(viewer, "cohort", host="localhost:8000")[0] == 200
        assert get(viewer, "cohort", host="example.test")[0] == 400
        assert {get(viewer, route, with_token=False)[0] for route in ("", "cohort", "wrong/cohort", "%C3%A9/")} == {403}
        outside = ["../server.py", "%2e%2e/server.py", "summary.csv", "slide?slide=../other", "slide?slide=linked"]
        outside += [f"slide?slide={workspace.root / 'other'}", "slide?slide=", "slide?slide=%00"]
        outside += [f"tile/{route}?slide=s" for route in ("label/0/0/0", "macro/0/0/0", "slide/9/0/0", "slide/0/2/0")]
        assert {route: get(viewer, route)[0] for route in outside} == dict.fromkeys(outside, 404)
        port = urlsplit(viewer.url).port
        assert f"--port {port} cannot be used" in workspace.refusal("view", results, "--port", port)
    socket.create_server(("127.0.0.1", port)).close()


def test_a_moved_slide_is_found_by_its_content_and_another_in_its_place_is_not_shown(results, workspace):
    moved = workspace.root / "archive" / "2026" / "renamed.tif"
    moved.parent.mkdir(parents=True)
    (workspace.root / "slides" / "s.tif").rename(moved)
    with nnunet_ext.view(results, browser=False) as viewer:
        problem = json.loads(get(viewer, "versions?slide=s")[1])["problem"]
        assert "s.tif: is no longer there" in problem and "--slides FOLDER" in problem
        assert tile(viewer, "prediction/0/0/0?slide=s")[..., 3].any()
        write_pyramid(workspace.root / "slides" / "s.tif", painted_slide(seed=1))
        assert b"has changed since" in get(viewer, "tile/slide/0/0/0?slide=s")[1]
    with nnunet_ext.view(results, slides=workspace.root / "archive", browser=False) as viewer:
        assert np.abs(tile(viewer, "slide/0/0/0?slide=s")[140, 140, :3] - TUMOUR).max() < 8


def test_a_label_in_the_slides_file_is_never_shown(workspace):
    path, sizes = workspace.root / "s.ome.tif", {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    with tifffile.TiffWriter(path) as file:
        file.write(np.full((512, 640, 3), (0, 255, 0), np.uint8), metadata={"Name": "label", **sizes})
        file.write(painted_slide([(100, 100, 80)]), tile=(128, 128), metadata={"Name": "scan", **sizes})
    nnunet_ext.segment(path, write_model(workspace.root / "m"), workspace.root / "out", exact=True)
    with nnunet_ext.view(workspace.root / "out", browser=False) as viewer:
        assert np.abs(tile(viewer, "slide/1/0/0?slide=s")[70, 70, :3] - TUMOUR).max() < 8
