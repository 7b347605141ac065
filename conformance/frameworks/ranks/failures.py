"""How a call on several ranks goes wrong. To the engine these are the kernel's own errors."""


class Misplaced(ValueError):
    """The placements do not fit this call."""


class OutputMisplaced(Misplaced):
    """They fit its arguments, but not what the ranks returned."""


class RankRaised(RuntimeError):
    """A rank raised, which may be a refusal."""


class RankFailed(RuntimeError):
    """A rank died or hung, or the ranks' results do not fit together. That is never a refusal."""
