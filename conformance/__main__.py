"""`python -m conformance` is the `gradconform` command."""

from conformance.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
