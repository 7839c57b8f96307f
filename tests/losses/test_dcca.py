import numpy as np
import pytest
import torch
from sklearn.cross_decomposition import CCA

from nnunet_ext.losses.dcca import danet_loss, dcca_loss, total_correlation
from nnunet_ext.networks.danet.network import Output
from nnunet_ext.recipes.loading import load_classifier_recipe, shipped_classifier_recipes


def test_agrees_with_classical_cca_on_known_correlations():
    generator, known = np.random.default_rng(0), np.array([0.9, 0.6, 0.3])
    shared, own = generator.standard_normal((2, 20_000, 3))
    mixings = [np.linalg.qr(generator.standard_normal((3, 3)))[0] * [2, 3, 5] for _ in range(2)]
    first, second = shared @ mixings[0] + 7, (known * shared + np.sqrt(1 - known**2) * own) @ mixings[1]
    found = total_correlation(torch.tensor(first), torch.tensor(second)).item()
    scores = CCA(3, tol=1e-10).fit_transform(first, second)
    classical = [np.corrcoef(one, other)[0, 1] for one, other in zip(scores[0].T, scores[1].T, strict=True)]
    assert found == pytest.approx(known.sum(), abs=0.02)
    assert found == pytest.approx(sum(classical), abs=1e-3)


def test_the_gradient_is_that_of_the_singular_values():
    first, second = torch.randn(2, 12, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    first.requires_grad_()
    bases = [torch.linalg.qr(view - view.mean(0)).Q for view in (first, second)]
    (expected,) = torch.autograd.grad(torch.linalg.svdvals(bases[0].T @ bases[1]).sum(), first)
    assert torch.allclose(torch.autograd.grad(total_correlation(first, second), first)[0], expected, atol=5e-3)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["two samples", "identical", "constant", "zero", "large"])
def test_the_gradient_is_finite(kind, precision):
    torch.manual_seed(0)
    noise = torch.randn(16, 512)
    views = {
        "two samples": (noise[:2], noise[2:4]),
        "identical": (noise, noise),
        "constant": (torch.ones(16, 512), noise),
        "zero": (0 * noise, 0 * noise),
        "large": (1e4 * noise[:2], 1e4 * noise[:2]),
    }[kind]
    first, second = (view.to(precision).clone().requires_grad_() for view in views)
    with torch.autocast("cpu", torch.bfloat16):
        loss = dcca_loss(first, second, 4)
    loss.backward()
    assert -1.0001 <= loss.item() <= 0
    assert first.grad.isfinite().all() and second.grad.isfinite().all()


@pytest.mark.parametrize("name", shipped_classifier_recipes())
def test_tells_correlated_from_independent_at_the_recipes_batch_size(name):
    recipe = load_classifier_recipe(name)
    torch.manual_seed(0)
    view, noise = torch.randn(2, recipe.batch_size, recipe.network.width)
    same, near, apart = (-dcca_loss(view, other, recipe.loss.dcca_dimensions) for other in (view, view + noise, noise))
    assert same > 0.99 and apart < 0.5 and apart + 0.15 < near < same - 0.15
    # The form of the paper cannot tell them apart.
    assert total_correlation(view, noise) > 0.99 * (recipe.batch_size - 1)


def test_the_loss_is_cross_entropy_and_both_terms():
    view = 10 * torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
    logits, target = torch.zeros(32, 3), torch.zeros(32, dtype=torch.long)

    def loss(nuclei, rest, weight=0.5):
        return danet_loss(
            Output(logits, {"image": view, "nuclei": nuclei, "non-nuclei": rest}, None), target, weight, 4
        )

    assert loss(view, -view) == pytest.approx(np.log(3) - 1, abs=1e-3)
    assert loss(view, 0 * view) == pytest.approx(np.log(3) - 0.5, abs=1e-3)
    assert loss(0 * view, view) == pytest.approx(np.log(3) - 0.5, abs=1e-3)
    assert loss(view, view, weight=0) == pytest.approx(np.log(3))
