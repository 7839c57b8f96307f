"""The versions of the software that is running, for the records from which a Methods section is written."""

import functools
from importlib.metadata import version

_installed = functools.cache(version)


def versions_of(*packages: str) -> dict[str, str]:
    """The versions of nnunet-ext and of the other `packages`."""
    return {package: _installed(package) for package in ("nnunet-ext", *packages)}
