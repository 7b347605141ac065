"""The command lines that reports show, for repeating a run or one case."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path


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
