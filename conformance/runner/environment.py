"""Versions and hardware, for the header of a report."""

import platform
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from conformance.settings import Settings


def describe_run(settings: Settings, command: str) -> dict[str, str]:
    """Return the `environment` of a run that starts now. Its hardware lacks any accelerator."""
    facts = describe_machine()
    facts["profile"] = settings.profile or "default"
    facts["seed"] = str(settings.seed)
    if settings.devices:
        facts["devices"] = ", ".join(settings.devices)
    if settings.shard:
        facts["shard"] = "{}/{}".format(*settings.shard)
    return facts | {"command": command}


def describe_machine(devices: Iterable[str] = ()) -> dict[str, str]:
    """Return versions, hardware and the time. Only an accelerator makes this import torch."""
    facts = {name: version(name) for name in ("gradconform", "torch", "numpy", "hypothesis")}
    facts["python"] = platform.python_version()
    facts["platform"] = f"{platform.system()} {platform.machine()}"
    facts["hardware"] = hardware(map(accelerator, devices))
    facts["started"] = datetime.now(UTC).isoformat(timespec="seconds")
    return facts


def hardware(accelerators: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, [*accelerators, _processor()])))


def accelerator(device: str) -> str:
    """Return the name of the hardware behind a device, or "" for the CPU."""
    if device == "cpu":
        return ""
    from conformance.devices import hardware_name

    return hardware_name(device)


def _processor() -> str:
    table = Path("/proc/cpuinfo")  # on Linux, platform.processor() gives only the architecture
    model = re.search(r"model name\s*: (.+)", table.read_text()) if table.exists() else None
    return model[1] if model else platform.processor() or platform.machine()
