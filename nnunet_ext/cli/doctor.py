"""`nnunet-ext doctor`: checks what most often stops a first run."""

import contextlib
import io
import os
import platform
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nnunet_ext.datasets import folders
from nnunet_ext.errors import UserError
from nnunet_ext.inference.engines.openvino_engine import has_openvino
from nnunet_ext.runtime.devices import cpu_has_bf16, mixed_precision, pick_device, precision
from nnunet_ext.runtime.workers import usable_cores
from nnunet_ext.trainers.catalogue import TRAINERS

_GIGABYTE = 2**30
_SHARED_MEMORY = Path("/dev/shm")


class Severity(StrEnum):
    """How much a finding matters."""

    OK = "ok"
    WARNING = "warning"
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    topic: str
    detail: str
    severity: Severity = Severity.OK


def print_findings() -> None:
    """Checks the installation, and ends the program with an error if it has a fault."""
    findings = check_installation()
    styles = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.FAULT: "red"}
    table = Table(box=None, show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(finding.severity, styles[finding.severity]), Text(finding.topic), Text(finding.detail))
    Console().print(table)
    if any(finding.severity is Severity.FAULT for finding in findings):
        sys.exit(1)


def check_installation() -> list[Finding]:
    """Makes every check."""
    return [
        Finding("Python", platform.python_version()),
        *(Finding(package, version(package)) for package in ("nnunet-ext", "nnunetv2", "torch")),
        *_device(),
        _cpu_engine(),
        *map(_folder, folders.VARIABLES),
        _trainer_discovery(),
        *([_shared_memory()] if _SHARED_MEMORY.is_dir() else []),
    ]


def _device() -> list[Finding]:
    try:
        device = pick_device()
    except UserError as error:
        return [Finding("Device", str(error), Severity.FAULT)]
    if device.type == "cuda":
        return check_gpus([torch.device("cuda", index) for index in range(torch.cuda.device_count())])
    cores = f", {usable_cores()} cores, {'with' if cpu_has_bf16() else 'without'} bf16" if device.type == "cpu" else ""
    return [Finding("Device", f"{device.type}{cores}. Give nnU-Net's commands -device {device.type}.")]


def check_gpus(devices: Sequence[torch.device]) -> list[Finding]:
    """Torch calls a card available even if it has no kernels for it, so one is run."""
    findings = []
    for device in devices:
        try:
            _convolve(torch.nn.Conv2d(3, 8, 3), device)
            findings.append(Finding("Device", f"{device}: {torch.cuda.get_device_name(device)}, {precision(device)}"))
        except RuntimeError as error:
            detail = (
                f"{device} cannot run torch {torch.__version__}: {_first_line(error)} Install a build for that card."
            )
            findings.append(Finding("Device", detail, Severity.FAULT))
    if findings[0].severity is Severity.OK:
        try:
            _convolve(torch.compile(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU())), devices[0])
            findings.append(Finding("Compiling", "works"))
        except RuntimeError as error:
            fix = "Install a C compiler, or export nnUNet_compile=false."
            detail = f"The stock recipes would fail: {_first_line(error)} {fix}"
            is_off = os.environ.get("nnUNet_compile", "true").lower() not in ("true", "1", "t")  # noqa: SIM112
            findings.append(Finding("Compiling", "is off") if is_off else Finding("Compiling", detail, Severity.FAULT))
    return findings


def _convolve(network: Any, device: torch.device) -> None:
    with mixed_precision(device):
        network.to(device)(torch.ones(1, 3, 16, 16, device=device)).sum().item()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."


def _cpu_engine() -> Finding:
    if has_openvino():
        return Finding("OpenVINO", version("openvino"))
    return Finding("OpenVINO", "Not installed, so the CPU predicts in torch, which is slower.", Severity.WARNING)


def _folder(variable: str) -> Finding:
    if not folders.is_set(variable):
        return Finding(
            variable, f"Not set. Only the demo runs without it: export {variable}=/a/folder", Severity.WARNING
        )
    folder = folders.root(variable).absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding(variable, f"{nearest} is not a folder that you can write to. Choose another.", Severity.FAULT)
    return Finding(variable, f"{folder}, {shutil.disk_usage(nearest).free / _GIGABYTE:.0f} GB free")


def _trainer_discovery() -> Finding:
    # nnU-Net's search looks at every module, and fails if a lazily loaded one then imports others.
    for module in list(sys.modules.values()):
        getattr(module, "__file__", None)
    for name in TRAINERS:
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                found = recursive_find_trainer_class_by_name(name)
        except RuntimeError:
            return Finding(
                "Trainers", f"nnU-Net cannot find {name}. Install again with `pip install .`.", Severity.FAULT
            )
        if found is not TRAINERS[name]:
            detail = f"nnU-Net finds another {name}, in {found.__module__}. Take it out of nnUNet_extTrainer."
            return Finding("Trainers", detail, Severity.FAULT)
    return Finding("Trainers", f"nnU-Net finds all {len(TRAINERS)}")


def _shared_memory() -> Finding:
    size = shutil.disk_usage(_SHARED_MEMORY).total / _GIGABYTE
    if size < 2:
        detail = f"{size:.2f} GB, too little for data workers. Start the container with --shm-size=8g."
        return Finding("Shared memory", detail, Severity.WARNING)
    return Finding("Shared memory", f"{size:.0f} GB")
