"""The device that the checks run on, and the comparison of its results with the CPU's."""

import copy

import torch

if torch.cuda.is_available():
    DEVICE = torch.device("cuda", 0)
else:
    from strict_device import DEVICE


def _compute_results(function, inputs, device):
    """The outputs, then the gradients of the inputs and parameters."""
    module = isinstance(function, torch.nn.Module)
    function = copy.deepcopy(function).to(device) if module else function
    inputs = [value.detach().to(device).requires_grad_() for value in inputs]
    torch.manual_seed(1)
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple | list) else [outputs]
    assert {output.device for output in outputs} == {device}
    parts = [torch.view_as_real(output) if output.is_complex() else output for output in outputs]
    loss = sum(
        (part.flatten() * torch.arange(part.numel(), device=device).cos()).sum() for part in parts
    )
    leaves = inputs + (list(function.parameters()) if module else [])
    gradients = (
        torch.autograd.grad(loss, leaves, materialize_grads=True) if loss.requires_grad else ()
    )
    return [value.detach().cpu() for value in (*outputs, *gradients)]


def assert_same_as_cpu(function, *inputs, tolerance=1e-9):
    expected = _compute_results(function, inputs, torch.device("cpu"))
    torch.testing.assert_close(
        _compute_results(function, inputs, DEVICE), expected, atol=tolerance, rtol=tolerance
    )


class CallModule(torch.nn.Module):
    """`call(layer, *inputs)` as a module."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer = layer
        self.call = call

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


def get_rng_states():
    device_state = torch.get_device_module(DEVICE).get_rng_state(DEVICE)
    return torch.get_rng_state().tolist(), device_state.tolist()
