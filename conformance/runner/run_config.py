"""What the controller tells every worker, and how both name the test behind a result."""

from dataclasses import dataclass, field

from conformance.known_failures import KnownFailure
from conformance.settings import Settings

CATALOGUE_NODE = "catalogue::"  # begins the node id of each test that checks a catalogue operator


@dataclass(frozen=True)
class Replay:
    """The one case to run, in the `call`-th check of an operator within its test."""

    op: str
    case_id: str
    call: int = 1
    debug: bool = False


@dataclass(frozen=True)
class RunConfig:
    settings: Settings
    known: list[KnownFailure] = field(default_factory=list)
    has_catalogue: bool = False  # the catalogue's operators are among the tests
    is_command: bool = True  # `gradconform` started pytest, so every test is there for its checks
    replay: Replay | None = None


def source_name(test: str, call: int | str) -> str:
    """Return a `Result.source`, which tells apart a test's repeated checks of one operator."""
    return test if call == 1 else f"{test} (call {call})"


def calling_test(source: str) -> str:
    """Return the test in a `Result.source`."""
    return source.rpartition(" (call ")[0] if source.endswith(")") else source
