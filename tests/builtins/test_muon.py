import pytest
import torch

from tests.support.models import relative_error
from turnout.api import Precision, Weight
from turnout_plugins.optimizers.muon import Muon, orthogonalize


@pytest.mark.parametrize("shape", [(24, 24), (16, 48), (48, 16)])
def test_orthogonalizing_applies_the_quintic_to_the_singular_values(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert relative_error(orthogonalize(matrices, 5, torch.float32), left * values[:, None] @ right) < 1e-4


def test_updates_follow_pytorchs_muon_for_hidden_matrices_and_its_adamw_for_the_rest():
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "blocks.0.up.weight": (48, 16),
        "blocks.1.up.weight": (48, 16),
        "tokens.weight": (20, 16),
        "norm.weight": (16,),
    }
    start = [torch.randn(shape, generator=generator) for shape in shapes.values()]
    weights = [Weight(name, shapes[name], x.clone(), (0,) * x.ndim) for name, x in zip(shapes, start, strict=True)]
    ours, theirs = Muon().build(weights, Precision()), [torch.nn.Parameter(x.clone()) for x in start]
    peers = [
        torch.optim.Muon(theirs[:2], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:3], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1),
        torch.optim.AdamW(theirs[3:], lr=0.01, betas=(0.9, 0.95), weight_decay=0),
    ]
    for _ in range(4):
        for parameter in theirs:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        ours.step([4 * parameter.grad for parameter in theirs], 0.01, torch.tensor(4.0), torch.tensor(False))
        for peer in peers:
            peer.step()
    errors = [relative_error(w.values - x, p - x) for w, p, x in zip(weights, theirs, start, strict=True)]
    # PyTorch's Muon iterates in bf16.
    assert max(errors[:2]) < 3e-2
    assert max(errors[2:]) < 1e-4
