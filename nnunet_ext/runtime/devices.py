"""Which device to compute on, and in which precision."""

import ctypes
import functools
import os
import platform
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch

from nnunet_ext.errors import UserError
from nnunet_ext.runtime.workers import usable_cores

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
PRECISION_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def pick_device(requested: str | None = None) -> torch.device:
    """The device that is requested, or else the first of CUDA, MPS and the CPU that is there."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if requested in (None, "cuda") and not present["cuda"] and _has_nvidia_gpu():
        raise UserError(
            f"There is an NVIDIA GPU here, but torch {torch.__version__} cannot use it. Install a build of torch "
            "for the CUDA version that `nvidia-smi` shows, or update the driver. To do without it, give --device cpu."
        )
    usable = [name for name, is_present in present.items() if is_present]
    if requested is not None and requested.lower() not in usable:
        raise UserError(f"The device '{requested}' is not available here. Choose from: {', '.join(usable)}.")
    return torch.device(requested.lower() if requested else usable[0])


def _has_nvidia_gpu() -> bool:
    """Whether one is meant for this process, whatever torch makes of it."""
    if "SLURM_JOB_ID" in os.environ:
        return any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


@functools.cache
def _cpu_description() -> str:
    """Only Linux has one."""
    file = Path("/proc/cpuinfo")
    return file.read_text() if file.is_file() else ""


@functools.cache
def cpu_has_bf16() -> bool:
    """Whether the processor computes in bf16, which is slower than fp32 where emulated."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_description().split())


def hardware_name(device: torch.device) -> str:
    """The device as a paper names it, such as "GPU (NVIDIA H100)"."""
    if device.type == "cuda":
        return f"GPU ({torch.cuda.get_device_name(device)})"
    if device.type == "mps":
        return "GPU (Apple)"
    model = re.search(r"^model name\s*: (.+)", _cpu_description(), re.MULTILINE)
    return f"CPU ({model[1].strip() if model else platform.machine()})"


def precision(device: torch.device) -> torch.dtype:
    """The type to compute in: bf16 wherever the hardware has it, since DINOv3 is reported to overflow in fp16."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bf16() else torch.float32


def mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    """A context in which torch computes in the device's `precision`."""
    dtype = precision(device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def memory_layout(device: torch.device) -> torch.memory_format:
    """The order in memory that images and weights should have on the device."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def reuse_freed_memory(device: torch.device) -> None:
    """Makes glibc keep freed memory, since a CPU would else fault every large tensor in again at each step."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def worker_environments(device: torch.device, workers: int | None = None) -> list[dict[str, str]]:
    """The variables of each worker process: by default one for each visible GPU, or one with all cores."""
    if device.type == "cuda":
        count = torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
        return [{"CUDA_VISIBLE_DEVICES": visible[worker % count].strip()} for worker in range(workers or count)]
    if not workers:
        return [{}]
    threads = max(1, usable_cores() // workers)
    return [{"OMP_NUM_THREADS": str(threads)} for _ in range(workers)]
