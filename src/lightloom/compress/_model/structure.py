"""Find the decoder layers of a model and the weight matrices in them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightloom._errors import RunError
from lightloom.compress._model.modeling import ConcatProjections

GATE = "gate"
UP = "up"
DOWN = "down"
MLP_ROLES = (GATE, UP, DOWN)

_SEPARATE_MLP_ROLES = {"mlp.gate_proj": GATE, "mlp.up_proj": UP, "mlp.down_proj": DOWN}
_FUSED_MLP_ROLES = {"mlp.gate_up_proj.0": GATE, "mlp.gate_up_proj.1": UP, "mlp.down_proj": DOWN}


@dataclass(frozen=True)
class MatrixSpec:
    """The location and shape of one `nn.Linear` in a decoder layer.

    Attributes:
        path: The module's name in the model.
        layer: The index of its decoder layer.
        role: One of `MLP_ROLES` inside the MLP; elsewhere the module's name in its layer.
        out_features: The number of rows.
        in_features: The number of columns.
    """

    path: str
    layer: int
    role: str
    out_features: int
    in_features: int

    @property
    def parameter_count(self) -> int:
        return self.out_features * self.in_features

    @property
    def parameters_per_rank(self) -> int:
        return self.out_features + self.in_features

    @property
    def max_rank(self) -> int:
        """The highest rank whose factors have fewer parameters than the matrix."""
        return (self.parameter_count - 1) // self.parameters_per_rank


def count_parameters(model: nn.Module) -> int:
    """Count the parameters of `model`. Tied weights count once."""
    return sum(parameter.numel() for parameter in model.parameters())


def find_matrices(model: Any) -> list[MatrixSpec]:
    """List the matrices of all decoder layers, after splitting each `gate_up_proj` in place."""
    model_type = model.config.model_type
    layers = getattr(model.base_model, "layers", None)
    if not layers:
        raise RunError(
            f"{model_type} models are not supported: expected decoder layers with SwiGLU MLPs"
        )
    if any("expert" in name for name, _ in layers.named_parameters()):
        raise RunError(
            f"{model_type} is a mixture of experts, which is not supported: "
            "each expert receives too few calibration tokens"
        )
    return [matrix for index in range(len(layers)) for matrix in _find_layer_matrices(model, index)]


def get_activation(mlp: Any) -> Any:
    """Return the activation function of `mlp`, or None if it has none under a known name."""
    return getattr(mlp, "act_fn", None) or getattr(mlp, "activation_fn", None)


def build_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Build a frozen `nn.Linear` from existing tensors."""
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    linear.weight = nn.Parameter(weight.detach().contiguous(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return linear


def build_factor_pair(expand: Tensor, reduce: Tensor, bias: Tensor | None) -> nn.Sequential:
    """Build the frozen module that computes `expand @ reduce @ x + bias`."""
    return nn.Sequential(build_linear(reduce, None), build_linear(expand, bias))


def _find_layer_matrices(model: Any, index: int) -> list[MatrixSpec]:
    layer = model.base_model.layers[index]
    mlp = getattr(layer, "mlp", None)
    if mlp is not None and type(getattr(mlp, "gate_up_proj", None)) is nn.Linear:
        mlp.gate_up_proj = _split_fused_linear(mlp.gate_up_proj)
    linears = {name: module for name, module in layer.named_modules() if type(module) is nn.Linear}
    mlp_names = {name for name in linears if name.startswith("mlp.")}
    roles = _FUSED_MLP_ROLES if mlp_names == _FUSED_MLP_ROLES.keys() else _SEPARATE_MLP_ROLES
    if mlp_names != roles.keys() or get_activation(mlp) is None:
        raise RunError(
            f"{model.config.model_type} models are not supported: layer {index} has no SwiGLU MLP "
            "of gate, up and down projections"
        )
    return [
        MatrixSpec(
            path=f"{model.base_model_prefix}.layers.{index}.{name}",
            layer=index,
            role=roles.get(name, name),
            out_features=linear.out_features,
            in_features=linear.in_features,
        )
        for name, linear in linears.items()
    ]


def _split_fused_linear(fused: nn.Linear) -> ConcatProjections:
    weights = [half.clone() for half in fused.weight.chunk(2)]
    biases = [None, None] if fused.bias is None else [half.clone() for half in fused.bias.chunk(2)]
    return ConcatProjections(map(build_linear, weights, biases))
