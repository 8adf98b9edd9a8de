"""Networks are ordinary modules."""

import pytest
import torch

from offline_rl.nets import MLP, Architecture, Critics, Spaces, frozen, linear
from tests.support import oracle
from tests.support.graphs import Operations


def network(outputs=1, layers=2, **options):
    torch.manual_seed(0)
    return MLP(3, outputs, 6, layers, members=2, **options).double(), torch.randn(5, 3, dtype=torch.float64)


@pytest.mark.parametrize(("layers", "outputs", "dropout"), [(1, 1, False), (3, 1, True), (2, 4, False), (2, 4, True)])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_derivatives_equal_finite_differences(layers, outputs, dropout, layer_norm):
    mlp, inputs = network(outputs, layers, layer_norm=layer_norm, activation="gelu" if dropout else "relu")
    factors = list(2.0 * torch.randint(2, (layers, 5, 6))) if dropout else []
    arguments = inputs.requires_grad_(), *mlp.parameters()

    assert torch.autograd.gradcheck(lambda x, *_: mlp(x, dropout=factors), arguments)
    assert torch.autograd.gradgradcheck(lambda x, *_: mlp(x, dropout=factors), arguments, fast_mode=True)


@pytest.mark.parametrize("outputs", [1, 4])
def test_function_transforms_use_the_weights_that_they_are_given(outputs):
    mlp, inputs = network(outputs, layer_norm=True)
    other, _ = network(outputs, layer_norm=True, last_gain=3)
    weights, _ = torch.func.stack_module_state([mlp, other])

    mapped = torch.vmap(lambda member: torch.func.functional_call(mlp, member, (inputs,)))(weights)

    expected = torch.stack([mlp(inputs), other(inputs)])
    oracle.assert_same(mapped, expected)
    for values in (mapped, expected):
        values.sin().sum().backward()
    oracle.assert_same([stack.grad[1] for stack in weights.values()], [weight.grad for weight in other.parameters()])
    hessian = torch.func.hessian(lambda x: mlp(x).square().sum())(inputs)
    oracle.assert_same(hessian, torch.autograd.functional.hessian(lambda x: mlp(x).square().sum(), inputs))


def test_autocast_lowers_only_the_hidden_layers():
    mlp, inputs = network()
    exact = mlp.float()(inputs.float())
    with torch.autocast("cpu", torch.bfloat16):
        lowered = mlp(inputs.float())
    lowered.sum().backward()
    assert lowered.dtype == torch.float32
    assert 0 < (lowered - exact).abs().max() < 0.02
    assert all(weight.grad.dtype == torch.float32 for weight in mlp.parameters())


def test_frozen_critics_pass_gradients_to_the_action_alone():
    critics = Critics(Spaces(4, 3), Architecture(8), members=5)
    action = torch.zeros(7, 3, requires_grad=True)
    with frozen(critics, first_only=True):
        q = critics(torch.ones(7, 4), action)
    q.sum().backward()
    assert action.grad.any()
    assert all(weight.grad is None for weight in critics.parameters())
    assert all(weight.requires_grad for weight in critics.parameters())
    torch.testing.assert_close(q, critics(torch.ones(7, 4), action)[:1])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch with oneDNN")
@pytest.mark.parametrize(("members", "inputs"), [(1, 3), (2, 40)])
def test_both_matrix_libraries_agree(monkeypatch, members, inputs):
    torch.manual_seed(0)
    mlp = MLP(inputs, 4, 24, members=members)
    rows = torch.randn(13, inputs, requires_grad=True)
    results = []
    monkeypatch.setattr(linear, "ONEDNN_LEAST_WORK", 0)
    for onednn in (False, True):
        monkeypatch.setattr(linear, "prefers_onednn", lambda onednn=onednn: onednn)
        with Operations() as operations:
            outputs = mlp(rows)
            results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), [rows, *mlp.parameters()])])
        assert any("mkldnn" in name for name in operations.names) == onednn
        assert mlp(rows * torch.nan).isnan().all()
        (slope,) = torch.autograd.grad(mlp(rows).sin().sum(), rows, create_graph=True)
        results[-1] += torch.autograd.grad(slope.square().sum(), list(mlp.parameters()))
    torch.testing.assert_close(*results)
