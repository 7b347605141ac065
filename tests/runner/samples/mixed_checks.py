import kernels
import torch

import conformance


def test_wrong():
    conformance.assert_conforms(kernels.lopsided, kernels.example())


def test_absent_device():
    conformance.assert_conforms(kernels.square, kernels.example(), devices=["cuda:63"])


def test_other_dtype():
    conformance.assert_conforms(kernels.square, kernels.example(), dtypes=[torch.float64])


def test_unrelated():
    assert kernels.square(torch.tensor(3.0)) == 9
