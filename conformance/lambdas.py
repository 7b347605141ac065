"""What results call a lambda."""

LAMBDA = " (lambda)"  # follows the name of what it calls


def anonymous(op: str) -> str:
    """The name that an older stored file has for this kernel: there, all lambdas have one."""
    return "<lambda>" if op.endswith(LAMBDA) else op
