"""Rotations, manifolds and image warps."""

import torch

from cases.outside.calls import Call, collector

CALLS: list[Call] = []
call = collector(CALLS)


@call("roma.special_procrustes", "roma", is_handwritten=True)
def roma_special_procrustes():
    import roma

    return roma.special_procrustes, torch.randn(10, 3, 3, requires_grad=True)


@call("roma.procrustes", "roma", is_handwritten=True)
def roma_procrustes():
    import roma

    return roma.procrustes, torch.randn(10, 3, 3, requires_grad=True)


@call("roma.rigid_points_registration", "roma", is_handwritten=True)
def roma_rigid_points_registration():
    import roma

    x = torch.randn(20, 3)
    y = x @ roma.random_rotmat().T + torch.randn(3) + 0.05 * torch.randn(20, 3)
    return roma.rigid_points_registration, x.requires_grad_(), y.requires_grad_()


@call("roma.symmatrixvec_to_unitquat", "roma", is_handwritten=True)
def roma_symmatrixvec_to_unitquat():
    import roma

    return roma.symmatrixvec_to_unitquat, torch.randn(8, 10, requires_grad=True)


@call("roma.rotvec_to_rotmat", "roma")
def roma_rotvec_to_rotmat():
    import roma

    return roma.rotvec_to_rotmat, torch.randn(16, 3, requires_grad=True)


@call("roma.rotmat_geodesic_distance", "roma")
def roma_rotmat_geodesic_distance():
    import roma

    return (
        roma.rotmat_geodesic_distance,
        roma.random_rotmat(10).requires_grad_(),
        roma.random_rotmat(10),
    )


@call("geoopt.PoincareBall.dist", "geoopt")
def geoopt_dist():
    import geoopt

    ball = geoopt.PoincareBall()
    x, y = (ball.expmap0(0.3 * torch.randn(16, 5)).detach().requires_grad_() for _ in range(2))
    return ball.dist, x, y


@call("geoopt.PoincareBall.expmap0", "geoopt")
def geoopt_expmap0():
    import geoopt

    return geoopt.PoincareBall().expmap0, (0.3 * torch.randn(16, 5)).requires_grad_()


@call("geoopt.linalg.sym_logm", "geoopt")
def geoopt_sym_logm():
    from geoopt.linalg import sym_logm

    a = torch.randn(3, 5, 5)
    return sym_logm, (a @ a.mT + torch.eye(5)).requires_grad_()


@call("kornia.warp_affine", "kornia", dsize=(8, 8))
def kornia_warp_affine():
    from kornia.geometry.transform import warp_affine

    matrix = torch.eye(2, 3) + 0.1 * torch.randn(1, 2, 3)
    return warp_affine, torch.rand(1, 3, 8, 8, requires_grad=True), matrix.requires_grad_()


@call("kornia.axis_angle_to_quaternion", "kornia")
def kornia_axis_angle_to_quaternion():
    from kornia.geometry.conversions import axis_angle_to_quaternion

    return axis_angle_to_quaternion, torch.randn(16, 3, requires_grad=True)


@call("kornia.spatial_soft_argmax2d", "kornia")
def kornia_spatial_soft_argmax2d():
    from kornia.geometry.subpix import spatial_soft_argmax2d

    return spatial_soft_argmax2d, torch.randn(2, 3, 6, 6, requires_grad=True)
