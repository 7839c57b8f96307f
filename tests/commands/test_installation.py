import importlib.util
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

REPOSITORY = Path(__file__).parents[2]


def python(code, *flags, cwd=None, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "nnUNet_extTrainer"} | variables
    return subprocess.check_output([sys.executable, *flags, "-c", code], env=environment, cwd=cwd, text=True).strip()


def test_start_up_keeps_the_users_folders_and_adds_ours_once():
    show = "import os; print(os.environ['nnUNet_extTrainer'])"
    once = python(show, nnUNet_extTrainer="/mine")
    assert [Path(entry).name for entry in once.split(os.pathsep)] == ["mine", "nnunet_ext_trainers"]
    assert python(show, nnUNet_extTrainer=once) == once


def test_light_modules_do_not_import_torch():
    modules = "nnunet_ext.cli.main, nnunet_ext.recipes.loading, nnunet_ext.datasets.splits, dataset_conversion.patches"
    functions = "nnunet_ext.convert, nnunet_ext.evaluate, nnunet_ext.open_results"
    assert python(f"import sys, {modules}; {functions}; print('torch' in sys.modules)") == "False"


def test_networks_need_nothing_of_nnunet():
    assert python("import sys, nnunet_ext.networks; print('nnunetv2' in sys.modules)") == "False"


@pytest.mark.slow
def test_a_wheel_brings_trainers_recipes_and_templates(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=REPOSITORY,
        check=True,
    )
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    # Without `site`, only the wheel's own .pth file runs, and the checkout is out of reach.
    found = python(
        f"import site, sys; site.addsitedir({str(site)!r}); sys.path += {libraries!r}\n"
        "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find\n"
        "from nnunet_ext.recipes.loading import recipe_path\n"
        "trainer = find('nnUNetTrainerHTNet')\n"
        "print(sys.modules[trainer.__module__].__file__); print(recipe_path('htnet-cpu'))",
        "-S",
        cwd=tmp_path,
    )
    assert all(Path(line).is_relative_to(site) for line in found.splitlines()[-2:])
    assert (site / "nnunet_ext" / "pages" / "templates" / "overview.html").exists()
    assert len(list((site / "nnunet_ext" / "viewer" / "static" / "openseadragon").iterdir())) == 2


def test_list_and_doctor(workspace):
    assert re.search(r"nnUNetTrainerHTNet\n(  .*\n)*  htnet-cpu ", workspace.ext("list", "--all"))
    assert "nnU-Net finds all" in workspace.ext("doctor")
    (workspace.root / "results").write_text("a file in the folder's place")
    assert re.search(r"fault +nnUNet_results", workspace.refusal("doctor"))


def test_doctor_finds_the_trainers_beside_a_lazily_loaded_module(workspace, monkeypatch):
    (workspace.root / "lazy_one.py").write_text("import needed_by_it")
    (workspace.root / "needed_by_it.py").touch()
    monkeypatch.syspath_prepend(workspace.root)
    spec = importlib.util.find_spec("lazy_one")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    monkeypatch.setitem(sys.modules, "lazy_one", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert "nnU-Net finds all" in workspace.ext("doctor")


def test_doctor_sees_lost_trainers(workspace, monkeypatch):
    monkeypatch.delenv("nnUNet_extTrainer")
    assert "nnU-Net cannot find" in workspace.refusal("doctor")


@pytest.mark.slow
def test_the_demo_learns_and_touches_only_its_folder(workspace):
    text = workspace.ext("demo", workspace.root / "my demo")
    assert float(re.search(r"Dice on an unseen synthetic slide: ([\d.]+)", text)[1]) > 0.85
    assert Image.open(re.search(r"Overlay: (.*)", text)[1]).width > 500
    assert text.endswith(f"nnunet-ext view '{workspace.root}/my demo/segmented'\n")
    assert [path.name for path in workspace.root.iterdir()] == ["my demo"]


def test_the_demo_keeps_out_of_a_used_folder(workspace):
    (workspace.root / "thesis.txt").touch()
    assert "holds other files" in workspace.refusal("demo", workspace.root)


def test_the_reference_and_the_signatures_for_editors_are_current():
    generated = runpy.run_path(str(REPOSITORY / "docs/make_reference.py"))["generated_files"]()
    assert len(generated) == 2
    for path, text in generated.items():
        assert path.read_text() == text, "Run `make docs`."


def test_links_in_the_docs_lead_somewhere():
    for page in [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], (page, anchor)
