"""Running checks under pytest.

A `Supervisor` sits in each process that runs tests, and a `Controller` in the one that starts
them. They share a `RunConfig`, and talk through a `Journal` on disk, which outlives a crashed
worker.
"""
