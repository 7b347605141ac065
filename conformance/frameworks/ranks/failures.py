"""These are the errors of a call on several ranks. The engine takes them for the kernel's own."""


class Misplaced(ValueError):
    """The placements do not fit this call."""


class OutputMisplaced(Misplaced):
    """The placements fit the arguments, but not what the ranks returned."""


class RankRaised(RuntimeError):
    """A rank raised, which may be a refusal."""


class RankFailed(RuntimeError):
    """A rank died or hung, or the ranks' results do not fit together. That is never a refusal."""
