"""How a run was made, as reports show it: versions, hardware and the command line."""

import os
import platform
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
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


def option_words(options: Mapping[str, object]) -> list[str]:
    """Return the words that give these options, where a list or a tuple repeats its option.

    True stands for an option without a value, and None and False for one that is left out.
    """
    words = []
    for option, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(option)
            elif value is not None and value is not False:
                words += [option, str(value)]
    return words


def command_line(*words: object) -> str:
    """Return the `gradconform` command with these words, without this machine's absolute paths."""
    return shlex.join(["gradconform", *map(relative, words)])


def relative(argument: object) -> str:
    """Return a word of a command line, with an absolute path in it made relative."""
    word = str(argument)
    option, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    path, colons, names = value.partition("::")
    if not os.path.isabs(path):
        return word
    return option + equals + path_from(os.curdir, path) + colons + names


def path_from(start: Path | str, path: Path | str) -> str:
    """Return the way from `start` to `path`, with forward slashes."""
    with suppress(ValueError):  # on Windows, no relative path leads to another drive
        path = os.path.relpath(path, start)
    return str(path).replace(os.sep, "/")
