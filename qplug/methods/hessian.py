"""The factor of a layer's inverse Hessian that GPTQ, SparseGPT and SpQR feed their errors through."""

from __future__ import annotations

import torch

from qplug.errors import UsageError

# Below this share of the mean diagonal, FP32 rounding would decide the factor of a singular Hessian.
_MIN_DAMPING = 1e-6


def inverse_hessian_factor(hessian: torch.Tensor, damping: float) -> torch.Tensor:
    """The upper triangular U with `U.T @ U == inverse(hessian + damping * mean(diagonal) * I)`.

    `hessian` is [..., K, K], symmetric, and is left unchanged. The result is like it, in FP32.
    A dead channel (a zero row and column) neither passes on error nor receives any, and an all-zero Hessian
    gives the identity. Where rounding leaves the damped matrix indefinite, the damping is raised tenfold
    until it is not.
    """
    if not damping >= 0:
        raise UsageError(f"damping must be 0 or more, not {damping}")
    if not hessian.isfinite().all():
        raise UsageError("the Hessian holds NaN or inf; calibrate in bfloat16 or float32")
    identity = torch.eye(hessian.shape[-1], device=hessian.device)
    scale = hessian.diagonal(dim1=-2, dim2=-1).float().mean(-1, keepdim=True)
    dampings = torch.full_like(scale, max(damping, _MIN_DAMPING)).where(scale > 0, 1)
    scale = scale.where(scale > 0, 1)[..., None]

    # Factoring with rows and columns reversed gives an upper R with R @ R.T = H, so U is R's inverse. That
    # takes one Cholesky factorization, where inverting H first takes two and squares the condition number.
    while True:
        reversed_hessian = hessian.flip(-2, -1).float().div_(scale)
        reversed_hessian.diagonal(dim1=-2, dim2=-1).add_(dampings)
        lower, failed = torch.linalg.cholesky_ex(reversed_hessian)
        if not failed.any():
            break
        dampings[failed != 0] *= 10
    del reversed_hessian
    factor: torch.Tensor = torch.linalg.solve_triangular(lower.flip(-2, -1), identity, upper=True)
    return factor.div_(scale.sqrt()).contiguous()
