"""Running checks under pytest.

A `Supervisor` sits in each process that runs tests, and a `Recorder` in the one that controls
them. They share a `Plan`, and talk through a `Journal` on disk, which outlives a crashed worker.
"""
