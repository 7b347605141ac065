"""The `gradconform` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from conformance.errors import UsageError

SUBCOMMANDS = ("audit", "compare", "run", "list", "replay", "known", "report", "diff", "bench")
BAD_USAGE = 2
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _parser(subcommands: Sequence[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="gradconform", description="Check the gradients of PyTorch kernels.")
    parser.add_argument("--version", action="version", version=version("gradconform"))
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in subcommands:
        module = import_module(f"conformance.cli.{name}")
        summary = (module.__doc__ or name).splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(subcommand=module)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")

    def run() -> int:
        # Importing only the subcommand that was asked for keeps the start quick.
        named = [word for word in words[:1] if word in SUBCOMMANDS]
        arguments = _parser(named or SUBCOMMANDS).parse_args(words)
        return arguments.subcommand.run(arguments)

    return exit_status(run)


def exit_status(run: Callable[[], int]) -> int:
    """Return what a command returns, or the status of an error that has been told to the user."""
    try:
        status = run()
        sys.stdout.flush()
    except UsageError as error:
        print("gradconform: error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        print("gradconform: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as in `gradconform list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
