"""What results call a lambda."""

LAMBDA = " (lambda)"  # in a result, this follows the name of what a lambda calls


def anonymous(op: str) -> str:
    """Return a kernel's name as older stored files have it, where all lambdas share one."""
    return "<lambda>" if op.endswith(LAMBDA) else op
