"""Deep canonical correlation analysis (Andrew et al., 2013), and DANet's loss of section 3.4."""

import torch
from torch import Tensor
from torch.nn import functional

from nnunet_ext.networks.danet.network import AUXILIARY, MAIN, Output

RIDGE = 1e-3
# Each takes a small singular value 1.5 times nearer to 1, so all above 0.00001 get there.
_POLAR_STEPS = 32


def total_correlation(first: Tensor, second: Tensor) -> Tensor:
    """The canonical correlations of two views of (..., samples, features), summed.

    They are the singular values of S11^(-1/2) S12 S22^(-1/2), whose sum is the matrix's inner product with its polar
    factor. Newton-Schulz steps find that factor, which is also the gradient, since an SVD would wait for a GPU.
    """
    # MPS has no float64.
    one, two = (_whitened((view.cpu() if view.is_mps else view).double()) for view in (first, second))
    product = one @ two.mT
    polar = product.detach()
    for _ in range(_POLAR_STEPS):
        polar = 1.5 * polar - 0.5 * polar @ polar.mT @ polar
    return (polar * product).sum((-2, -1)).float().to(first.device)


def _whitened(view: Tensor) -> Tensor:
    """A view with uncorrelated features, as (..., features, samples).

    A Cholesky factor gives the same singular values as the root, and its gradient survives equal eigenvalues.
    """
    centred = (view - view.mean(-2, keepdim=True)).mT / max(view.shape[-2] - 1, 1) ** 0.5
    covariance = centred @ centred.mT + RIDGE * torch.eye(view.shape[-1], dtype=view.dtype, device=view.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance).L, centred, upper=False)


def dcca_loss(first: Tensor, second: Tensor, dimensions: int) -> Tensor:
    """Minus the mean correlation of two (batch, width) views, taken within blocks of `dimensions` features.

    Over all features at once, a batch smaller than the width is perfectly correlated whatever it holds.
    """
    one, two = (view.unflatten(1, (-1, dimensions)).transpose(0, 1) for view in (first, second))
    return -total_correlation(one, two).mean() / dimensions


def danet_loss(output: Output, target: Tensor, dcca_weight: float, dimensions: int) -> Tensor:
    """Cross-entropy, plus a DCCA loss between the image's branch and each auxiliary branch."""
    loss = functional.cross_entropy(output.logits.float(), target)
    if dcca_weight and len(output.vectors) > 1:
        for branch in AUXILIARY:
            loss = loss + dcca_weight * dcca_loss(output.vectors[MAIN], output.vectors[branch], dimensions)
    return loss
