"""The optimiser that a method's settings describe."""

from collections.abc import Iterable

from torch import Tensor

from lightloom import _adam
from lightloom.challenge._training.settings import Settings


class Adam(_adam.Adam):
    """Fused Adam that, unlike `torch.optim.Adam`, does not import `torch._dynamo`.

    It has `zero_grad`, `step`, `state_dict` and `load_state_dict`. To follow a schedule, assign to
    `learning_rate`.

    Args:
        parameters: The tensors to optimise.
        settings: Supplies `learning_rate`, `betas` and `weight_decay`.

    Example:
        >>> weight = torch.zeros(1, requires_grad=True)
        >>> optimizer = Adam([weight], Settings(learning_rate=0.5))
        >>> (weight - 3).square().sum().backward()
        >>> optimizer.step()
        >>> round(weight.item(), 3)
        0.5

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", ICLR 2015.
    """

    def __init__(self, parameters: Iterable[Tensor], settings: Settings) -> None:
        super().__init__(parameters, settings.learning_rate, settings.betas, settings.weight_decay)
