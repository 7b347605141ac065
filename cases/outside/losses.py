"""Losses and differentiable metrics."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("kornia.focal_loss", "kornia", alpha=0.5, gamma=2.0, reduction="mean")
def kornia_focal_loss():
    from kornia.losses import focal_loss

    return focal_loss, torch.randn(2, 5, 4, 6, requires_grad=True), torch.randint(5, (2, 4, 6))


@call("kornia.total_variation", "kornia")
def kornia_total_variation():
    from kornia.losses import total_variation

    return total_variation, torch.rand(2, 3, 8, 8, requires_grad=True)


@call("monai.DiceLoss", "monai")
def monai_dice_loss():
    from monai.losses import DiceLoss

    return (
        DiceLoss(to_onehot_y=True, softmax=True),
        torch.randn(2, 3, 8, 8, requires_grad=True),
        torch.randint(3, (2, 1, 8, 8)),
    )


@call("monai.LocalNormalizedCrossCorrelationLoss", "monai")
def monai_local_normalized_cross_correlation_loss():
    from monai.losses import LocalNormalizedCrossCorrelationLoss

    loss = LocalNormalizedCrossCorrelationLoss(spatial_dims=2)
    return loss, torch.rand(2, 1, 10, 10, requires_grad=True), torch.rand(2, 1, 10, 10)


@call("pytorch_msssim.ssim", "pytorch-msssim", data_range=1.0)
def pytorch_msssim_ssim():
    from pytorch_msssim import ssim

    return ssim, torch.rand(2, 1, 16, 16, requires_grad=True), torch.rand(2, 1, 16, 16)


@call("auraloss.STFTLoss", "auraloss")
def auraloss_stft_loss():
    from auraloss.freq import STFTLoss

    loss = STFTLoss(fft_size=64, hop_size=16, win_length=64)
    return loss, torch.randn(2, 1, 256, requires_grad=True), torch.randn(2, 1, 256)


@call("auraloss.SISDRLoss", "auraloss")
def auraloss_sisdr_loss():
    from auraloss.time import SISDRLoss

    target = torch.randn(2, 1, 128)
    return SISDRLoss(), (target + 0.3 * torch.randn(2, 1, 128)).requires_grad_(), target


@call("torchmetrics.pearson_corrcoef", "torchmetrics")
def torchmetrics_pearson_corrcoef():
    from torchmetrics.functional import pearson_corrcoef

    return pearson_corrcoef, torch.randn(100, requires_grad=True), torch.randn(100)


@call("torchmetrics.pairwise_euclidean_distance", "torchmetrics")
def torchmetrics_pairwise_euclidean_distance():
    from torchmetrics.functional import pairwise_euclidean_distance

    return (
        pairwise_euclidean_distance,
        torch.randn(12, 8, requires_grad=True),
        torch.randn(10, 8, requires_grad=True),
    )
