"""Running a kernel, and recording what it does."""
