"""Which cases are tried, what they may cost, and the runner that builds and judges them."""
