"""Finds the folder of a model that a user names by its path, by its dataset's number or by its name on the hub."""

from pathlib import Path

from nnunet_ext.datasets import folders
from nnunet_ext.datasets.format import DESCRIPTION_FILE, data_hash
from nnunet_ext.errors import FileError, UserError, refuse_all
from nnunet_ext.models.checkpoints import CARD_FILE, FEATURES_FILE, PROVENANCE_FILE, SEEN_FILE, final_checkpoints
from nnunet_ext.storage.files import read_json
from nnunet_ext.storage.hub import fetch_if_present, from_hub, hub_repository

# What the plans of the recipes `pretrained` and `pretrained-cpu` begin with, also after fine-tuning.
_RECOMMENDED = "nnUNetTrainerPretrained__pretrained"


def locate_model(name: Path | str) -> Path:
    """The folder that `name` stands for. A text is a dataset's number or `hf-hub:ORG/NAME`, as options give them."""
    if isinstance(name, Path):
        return name
    address = hub_repository(name)
    return _by_number(name) if address is None else _on_hub(name, address)


def locate_results(name: Path | str) -> Path:
    """As `locate_model`, for work that needs a results folder. Nothing is fetched."""
    if isinstance(name, str) and hub_repository(name) is not None:
        raise FileError(name, "would be an exported model, which does not record whom it saw. Give a results folder.")
    return locate_model(name)


def _by_number(number: str) -> Path:
    models, namesake = _finished_models(int(number)), Path(number)
    if (namesake / CARD_FILE).is_file() or (namesake / "plans.json").is_file():
        refuse_all(
            f"{number} is a model's folder here, and a dataset that has a model. Give one of these in its place:",
            [f"./{number}", *models] if models else [],
        )
        return namesake
    if not models:
        raise FileError(
            folders.root(folders.RESULTS),
            f"has no finished model of dataset {number}. Train one with `nnunet-ext run -d {number}`, or give a "
            "model's folder.",
        )
    # After a dataset was replaced, the recommended model may be the one that is out of date.
    data = {(model.parent, data_hash(read_json(model / DESCRIPTION_FILE))) for model in models}
    recommended = [model for model in models if model.name.startswith(_RECOMMENDED)]
    # One that was moved aside, such as `..._2d.old`, is a further choice and never the recommended one.
    is_clear = recommended and len(data) == 1 and recommended[0].name.endswith("__2d")
    choices = recommended if is_clear else models
    refuse_all(f"Dataset {number} has several models. Give one of them in its place:", models if choices[1:] else [])
    return choices[0]


def _finished_models(dataset_id: int) -> list[Path]:
    if not folders.is_set(folders.RESULTS):
        return []
    found = folders.root(folders.RESULTS).glob(f"{folders.dataset_prefix(dataset_id)}_*/*__*__*/plans.json")
    return sorted(plans.parent for plans in found if final_checkpoints(plans.parent))


def _on_hub(name: str, address: str) -> Path:
    """Fetches only the files that are read as data, and all of them from one commit."""
    repository, _, revision = address.partition("@")
    try:
        card = from_hub(repository, CARD_FILE, revision or None)
        commit = card.parent.name
        for fold in _folds_in(card):
            from_hub(repository, f"fold_{fold}.safetensors", commit)
            for ending in (FEATURES_FILE, SEEN_FILE):
                fetch_if_present(repository, f"fold_{fold}.{ending}", commit)
        for file in ("README.md", PROVENANCE_FILE):
            fetch_if_present(repository, file, commit)
    except UserError:
        raise
    except Exception as error:  # The hub's and the HTTP libraries' errors share no base class.
        raise FileError(
            name,
            f"could not be fetched ({type(error).__name__}). Write it as hf-hub:ORG/NAME or hf-hub:ORG/NAME@REVISION, "
            f"for a repository that holds the {CARD_FILE} and weights of `nnunet-ext export`. If that is private or "
            "gated, run `hf auth login`. If this machine has no network, give a downloaded folder.",
        ) from error
    return card.parent


def _folds_in(card: Path) -> list[str]:
    content = read_json(card)
    folds = content.get("folds") if isinstance(content, dict) else None
    if not isinstance(folds, list) or not all(str(fold).isdecimal() or fold == "all" for fold in folds):
        raise FileError(card, "is not the card of a model that `nnunet-ext export` wrote. Check the repository's name.")
    return folds
