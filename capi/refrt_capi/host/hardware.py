"""The hardware that plugins are shown: what this machine has, or what the user describes."""

import itertools
import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

from refrt.errors import InvalidInputError, quoted
from refrt_capi.api.devices import HardwareDevice, HardwareType

_NVIDIA = 0x10DE
_VENDORS = {0x8086: "Intel", 0x1022: "AMD", 0x1002: "AMD", _NVIDIA: "NVIDIA", 0x13B5: "ARM", 0x106B: "Apple"}
_CPU_MARKS = {"GenuineIntel": 0x8086, "AuthenticAMD": 0x1022, "CPU implementer\t: 0x41": 0x13B5}
_PCI_CLASSES = {0x03: HardwareType.GPU, 0x12: HardwareType.NPU}
_DESCRIPTION = re.compile(
    r"(cpu|gpu|npu)(?::(0x[0-9a-f]{1,8})(?::(0x[0-9a-f]{1,8}))?)?(?:@([0-9a-f]{4,8}(?::[0-9a-f]{2}){2}\.[0-7]))?"
)


def chosen_description(description: str | None) -> str:
    """The user's description of the hardware, which is empty for the true one."""
    if not isinstance(description, str | None):
        raise InvalidInputError(f'hardware is text such as "cpu:0x8086,gpu", not {type(description).__name__}.')
    return os.environ.get("REFRT_PLUGIN_HARDWARE", "") if description is None else description


def hardware(description: str, bus: Path = Path("/sys/bus/pci/devices")) -> list[HardwareDevice]:
    """A description lists devices as `cpu:0x8086,gpu:0x10de:0x2330@0000:65:00.0`: kind, vendor, device and address.

    Without an address, a device has that of the next one on the bus that fits. Plugins find their GPU by it.
    """
    present = _on_the_bus(bus)
    found = [_Found(HardwareType.CPU, _cpu_vendor()), *present] if not description else []
    for wanted in map(_described, description.split(",") if description else ()):
        real = next((real for real in present if wanted.fits(real) and real not in found), None)
        found.append(real or wanted)
    gpus = itertools.count()
    return [_device(item, next(gpus) if item.kind == HardwareType.GPU else None) for item in found]


class _Found(NamedTuple):
    kind: HardwareType
    vendor_id: int
    device_id: int = 0
    address: str = ""

    def fits(self, real: "_Found") -> bool:
        same = (self.kind, self.vendor_id) == (real.kind, real.vendor_id)
        return same and self.device_id in (0, real.device_id) and self.address in ("", real.address)


def _described(item: str) -> _Found:
    match = _DESCRIPTION.fullmatch(item.strip().lower())
    if match is None:
        raise InvalidInputError(
            f"{quoted(item)} describes no device.\nWrite cpu, gpu or npu, then optionally the ids of vendor and "
            'device in hexadecimal and the PCI address, as in "cpu:0x8086,gpu:0x10de:0x2330@0000:65:00.0".'
        )
    return _Found(HardwareType[match[1].upper()], int(match[2] or "0", 16), int(match[3] or "0", 16), match[4] or "")


def _on_the_bus(bus: Path) -> list[_Found]:
    """The display controllers and accelerators that Linux lists."""
    found = []
    for folder in sorted(bus.glob("*")):
        try:
            kind, vendor, device = (int((folder / name).read_text(), 16) for name in ("class", "vendor", "device"))
        except (OSError, ValueError):
            continue
        if kind >> 16 in _PCI_CLASSES:
            found.append(_Found(_PCI_CLASSES[kind >> 16], vendor, device, folder.name))
    return found


def _device(found: _Found, card: int | None) -> HardwareDevice:
    """Its metadata has onnxruntime's keys."""
    metadata = {"pci_bus_id": found.address} if found.address else {}
    if card is not None:
        metadata |= {"card_idx": str(card)} | ({"Discrete": "1"} if found.vendor_id == _NVIDIA else {})
    return HardwareDevice(found.kind, found.vendor_id, found.device_id, _VENDORS.get(found.vendor_id, ""), metadata)


def _cpu_vendor() -> int:
    if platform.system() == "Darwin":
        return 0x106B if platform.machine() == "arm64" else 0x8086
    try:
        with open("/proc/cpuinfo") as file:
            text = file.read(4096)
    except OSError:
        text = platform.processor()
    return next((vendor for mark, vendor in _CPU_MARKS.items() if mark in text), 0)
