"""GPUs' published specifications, and the hardware and library versions that a manifest records."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import psutil

_LIBRARIES = ("baton-lm", "torch", "deepspeed", "ray", "transformers", "tokenizers", "datasets")


class Gpu(NamedTuple):
    teraflops: int  # Peak dense bf16 throughput.
    gigabytes: int


# The first key whose words are all in the device's name wins, so more specific keys come first.
GPUS = {
    "H100 PCIe": Gpu(756, 80),
    "H100 NVL": Gpu(835, 94),
    "H200 NVL": Gpu(835, 141),
    "H100": Gpu(989, 80),
    "H200": Gpu(989, 141),
    "B200": Gpu(2250, 180),
    "A100 40GB": Gpu(312, 40),
    "A100": Gpu(312, 80),
    "L40S": Gpu(362, 48),
    "L4": Gpu(121, 24),
    "RTX 4090": Gpu(165, 24),
}


def find_gpu(name: str) -> Gpu | None:
    """Look up a GPU's specifications by its device name, or return None if it is unknown."""
    words = set(name.lower().replace("-", " ").replace(" gb", "gb").split())
    return next((gpu for key, gpu in GPUS.items() if words.issuperset(key.lower().split())), None)


class LocalGpu(NamedTuple):
    name: str
    memory_bytes: float


@cache
def local_gpus() -> list[LocalGpu]:
    """Ask the driver for this machine's GPUs, which takes far less time than importing torch."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    gpus = []
    for line in listing.splitlines():
        name, _, mebibytes = line.rpartition(", ")
        # A GPU that shares the host's memory has none of its own to report.
        gpus.append(LocalGpu(name, int(mebibytes) * 2**20 if mebibytes.isdigit() else psutil.virtual_memory().total))
    return gpus


@cache
def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def hardware_name(gpu: str | None) -> str:
    """Return the name of the GPU or, if there is none, of the CPU."""
    return gpu or _processor()


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
