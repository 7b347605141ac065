import kernels

import conformance


def test_first():
    conformance.assert_conforms(kernels.square, kernels.example())


def test_second():
    conformance.assert_conforms(kernels.waits, kernels.example())
