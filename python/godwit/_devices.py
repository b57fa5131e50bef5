"""The devices that models can run on."""

import ctypes
from dataclasses import dataclass

from . import _abi
from ._library import call, core, text_of


@dataclass(frozen=True)
class Device:
    name: str  # as load() takes it: "cpu", "cuda:0"
    description: str
    memory_bytes: int
    compute_capability: int  # 90 for 9.0; 0 on a CPU
    processors: int  # multiprocessors, or the default thread count


def _describe(name: str) -> Device:
    info = _abi.DeviceInfo(size=ctypes.sizeof(_abi.DeviceInfo))
    call(core.gw_device_describe, name.encode(), info)
    return Device(name, text_of(info.description), info.memory_bytes, info.compute_capability, info.processors)


def devices() -> list[Device]:
    """The CPU, then each usable GPU."""
    return [_describe("cpu"), *(_describe(f"cuda:{index}") for index in range(core.gw_gpu_count(None)))]
