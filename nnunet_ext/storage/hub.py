"""Files of the Hugging Face hub. All our requests to it start here."""

import os
from contextlib import suppress
from pathlib import Path

_PREFIX = "hf-hub:"


def hub_repository(name: str) -> str | None:
    """The repository in a name such as `hf-hub:OWNER/MODEL`, or None. Like timm, it takes `hf_hub:` too."""
    return name[len(_PREFIX) :] if name.lower().replace("_", "-").startswith(_PREFIX) else None


def from_hub(repository: str, filename: str, revision: str | None = None) -> Path:
    """A file of the hub, from its cache if it is there. A `revision` is a branch, a tag or a commit."""
    # Slow to import, and the options are checked without it.
    import huggingface_hub
    import huggingface_hub.constants
    from huggingface_hub.errors import EntryNotFoundError

    # No telemetry, from the hub or from its downloader. The hub has read its own variable on import.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_XET_TELEMETRY_ENABLED="0")
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision), str):
        return Path(cached)
    # This fails at once where the download itself would retry for a minute. Only that notes a file's absence.
    with suppress(EntryNotFoundError):
        url = huggingface_hub.hf_hub_url(repository, filename, revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=30)
    return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))


def fetch_if_present(repository: str, filename: str, commit: str) -> None:
    """Fetches a file that a commit may lack. Once that is known, the hub is not asked again."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if huggingface_hub.try_to_load_from_cache(repository, filename, revision=commit) is not None:
        return
    try:
        from_hub(repository, filename, commit)
    except EntryNotFoundError as error:
        # That one says only that the hub could not be asked.
        if isinstance(error, LocalEntryNotFoundError):
            raise
