"""Unpacks what a release stored."""

import tarfile
from pathlib import Path


def unpacked(workspace, release):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(workspace.root, filter="data")
    return workspace
