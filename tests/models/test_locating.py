import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import huggingface_hub.constants
import pytest

import nnunet_ext
from dataset_conversion.options import SlideOptions
from nnunet_ext.classification.options import TrainClassifierOptions
from nnunet_ext.inference.export import export_model
from nnunet_ext.models.model import load_model
from nnunet_ext.models.seen import Seen, export_seen, recorded_seen
from tests.pyramids import painted_slide, write_pyramid
from tests.stand_ins import write_model
from tests.workspace import load

STOCK, RECOMMENDED = "nnUNetTrainer__nnUNetPlans__2d", "nnUNetTrainerPretrained__pretrained-cpu__2d"
FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def slide(workspace):
    return write_pyramid(workspace.root / "s.tif", painted_slide([(80, 80, 40)], size=(200, 200)), mpp=1)


def trained(workspace, name, **options):
    return write_model(workspace.root / "results" / "Dataset001_Glands" / name, **options)


def used(workspace, slide, model):
    workspace.ext("segment", slide, "-m", model, "-o", workspace.root / "out", "--exact")
    return load(workspace.root / "out" / "s" / "summary.json")


def refusal(workspace, slide, model):
    return workspace.refusal("segment", slide, "-m", model, "-o", workspace.root / "out")


def test_a_number_is_the_only_model_or_the_recommended_one(workspace, slide):
    assert "no finished model of dataset 1" in refusal(workspace, slide, 1)
    stock, unfinished = trained(workspace, STOCK), trained(workspace, RECOMMENDED)
    shutil.rmtree(unfinished / "fold_0")
    first = used(workspace, slide, 1)
    assert first["model"]["name"] == STOCK
    # The folder knows a model by its content, so another name for it redoes nothing.
    assert used(workspace, slide, stock) == first and not (workspace.root / "out" / "replaced").exists()

    other = trained(workspace, "nnUNetTrainerHTNet__htnet__2d")
    assert all(str(model) in refusal(workspace, slide, 1) for model in (stock, other))
    recommended = trained(workspace, RECOMMENDED, random=True)
    assert f"The model 001 is {recommended}." in workspace.ext("segment", "-m", "001", "-o", workspace.root / "out")
    assert load(workspace.root / "out" / "s" / "summary.json")["model"]["name"] == RECOMMENDED
    trained(workspace, RECOMMENDED.replace("cpu", "cpu-tuned"))
    assert "several models" in refusal(workspace, slide, 1)


def test_the_recommended_model_is_not_taken_where_another_is_of_other_data(workspace, slide):
    trained(workspace, RECOMMENDED)
    file = trained(workspace, STOCK) / "dataset.json"
    file.write_text(json.dumps(load(file) | {"nnunet_ext": {"hash": "newer"}}))
    assert "several models" in refusal(workspace, slide, 1)


def test_a_model_that_was_moved_aside_is_not_the_recommended_one(workspace, slide):
    trained(workspace, f"{RECOMMENDED}.old")
    trained(workspace, STOCK)
    assert "several models" in refusal(workspace, slide, 1)


def test_a_folder_that_is_named_as_a_number(workspace, slide, monkeypatch):
    monkeypatch.chdir(workspace.root)
    write_model(workspace.root / "1", names=("here",))
    assert used(workspace, slide, 1)["model"]["name"] == "1"
    stock = trained(workspace, STOCK)
    assert all(choice in refusal(workspace, slide, 1) for choice in ("./1", str(stock)))
    assert used(workspace, slide, "./1")["model"]["name"] == "1"
    with workspace.activated():
        assert "here" in nnunet_ext.load_model(Path("1"), exact=True).labels
        (workspace.root / "1" / "plans.json").unlink()
        assert "tumor" in nnunet_ext.load_model(1, exact=True).labels


def test_every_option_that_names_a_model_takes_a_number_or_the_hub(prepared):
    assert (
        TrainClassifierOptions(source="images", output="out", nuclei="hf-hub:lab/nuclei").nuclei == "hf-hub:lab/nuclei"
    )
    assert SlideOptions.model_fields["mine"].annotation == Path | str | None
    for command in ("export", "distill"):
        assert "no finished model of dataset 7" in prepared.refusal(command, 7, "-o", prepared.root / "out")
    assert "no finished model of dataset 7" in prepared.refusal("run", "-d", 1, "--from", 7)
    assert "would be an exported model" in prepared.refusal("run", "-d", 1, "--from", "hf-hub:lab/glands")


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves a folder for each commit of the repository lab/glands."""

    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        repository, _, rest = self.path.partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.revisions.get(revision, revision)
        file = self.server.folder / commit / name
        content = file.read_bytes() if file.is_file() and repository == "/lab/glands" else None
        headers = {"X-Repo-Commit": commit, "Content-Length": len(content or b"")}
        if content is None:
            kind = "Repo" if repository != "/lab/glands" else "Entry" if file.parent.exists() else "Revision"
            headers["X-Error-Code"] = f"{kind}NotFound"
        else:
            headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
        self.send_response(403 if name in self.server.withheld else 404 if content is None else 200)
        for key, value in headers.items():
            if name not in self.server.withheld or key == "Content-Length":
                self.send_header(key, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(workspace, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests, server.withheld = workspace.root / "hub", [], ()
        server.revisions = {"main": FIRST, "v2": SECOND}
        for commit, name in ((FIRST, "first"), (SECOND, "second")):
            model = load_model(write_model(workspace.root / name, (0, 1), names=(name,)))
            export_model(model, server.folder / commit, onnx=False)
            export_seen(Seen(pixels=["1234"]), server.folder / commit, 1)
            (server.folder / commit / "checkpoint_final.pth").write_bytes(b"a pickle")
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workspace.root / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_on_the_hub_is_fetched_once_and_as_data_alone(workspace, slide, hub):
    first = used(workspace, slide, "hf-hub:lab/glands")
    assert first["model"]["digest"] == load_model(hub.folder / FIRST).digest()
    assert recorded_seen(load_model("hf-hub:lab/glands").folder, 1).pixels == ["1234"]
    assert {Path(path).suffix for path, _ in hub.requests} == {".json", ".safetensors", ".md"}
    assert not [agent for _, agent in hub.requests if "torch" in agent]

    # The cohort's model does not change under it, and no network is needed.
    hub.revisions["main"] = SECOND
    hub.requests.clear()
    assert used(workspace, slide, "hf-hub:lab/glands") == first and not hub.requests
    for revision in ("v2", SECOND):
        assert "second" in nnunet_ext.load_model(f"hf-hub:lab/glands@{revision}", exact=True).labels


def test_a_download_that_was_cut_off_is_never_used_in_part(workspace, slide, hub):
    hub.withheld = ["fold_1.seen.json"]
    for _ in range(2):
        assert "could not be fetched" in refusal(workspace, slide, "hf-hub:lab/glands")
    hub.withheld = []
    assert recorded_seen(load_model("hf-hub:lab/glands").folder, 1).pixels == ["1234"]


def test_what_is_no_exported_model_on_the_hub_is_refused(workspace, slide, hub):
    for name in ("lab/other", "lab/glands@v3", "", "a/b/c"):
        assert "hf-hub:ORG/NAME@REVISION" in refusal(workspace, slide, f"hf-hub:{name}")
    (hub.folder / FIRST / "model.json").write_text('{"folds": ["first"]}')
    assert "is not the card" in refusal(workspace, slide, "hf-hub:lab/glands")
