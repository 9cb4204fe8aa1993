"""Resizing, scaling and PCA. Fitted values are buffers, so they are saved with the model."""

import torch
from torch import Tensor, nn

from lightloom._filters import Filter, build_filter_weights

# An eigenvalue below this fraction of the largest one is rounding error.
_RANK_TOLERANCE = 1e-10


class BilinearResize(nn.Module):
    """Resize images (count, height, width) to `output_shape`, as Pillow's bilinear filter does."""

    def __init__(self, output_shape: tuple[int, int]) -> None:
        super().__init__()
        self.output_shape = output_shape

    def forward(self, images: Tensor) -> Tensor:
        maps = nn.functional.interpolate(
            images[:, None], self.output_shape, mode="bilinear", antialias=True
        )
        return maps[:, 0].clamp(0, 1)


class SeparableResize(nn.Module):
    """Resize images with one matrix for the rows and one for the columns.

    This is for the filters that `interpolate` lacks: Pillow's "lanczos", and an "area" filter that
    weights pixels by their overlap at fractional ratios too.
    """

    row_weights: Tensor
    column_weights: Tensor

    def __init__(
        self, input_shape: tuple[int, int], output_shape: tuple[int, int], kind: Filter
    ) -> None:
        super().__init__()
        row_weights = build_filter_weights(input_shape[0], output_shape[0], kind)
        column_weights = build_filter_weights(input_shape[1], output_shape[1], kind)
        self.register_buffer("row_weights", row_weights, persistent=False)
        self.register_buffer("column_weights", column_weights, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        # The Lanczos filter overshoots at edges.
        return (self.row_weights @ images @ self.column_weights.T).clamp(0, 1)


class MinMaxScaler(nn.Module):
    """Map each column's training range to [0, 1], and clip values outside that range.

    A column that is constant in the training data always maps to 0.

    Args:
        columns: Number of columns.

    Shape:
        (..., columns) to (..., columns).

    Example:
        >>> scaler = MinMaxScaler(2)
        >>> scaler.fit(torch.tensor([[0.0, 10.0], [4.0, 20.0]]))
        >>> scaler(torch.tensor([1.0, 30.0])).tolist()
        [0.25, 1.0]
    """

    minimum: Tensor
    scale: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("minimum", torch.zeros(columns))
        self.register_buffer("scale", torch.ones(columns))

    def fit(self, values: Tensor) -> None:
        """Store the range of each column.

        Args:
            values: Training data, shaped (row_count, columns).
        """
        minimum = values.amin(dim=0)
        maximum = values.amax(dim=0)
        self.minimum.copy_(minimum)
        self.scale.copy_((maximum - minimum).reciprocal().nan_to_num(posinf=0.0))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.minimum) * self.scale).clamp(0, 1)


class PrincipalComponents(nn.Module):
    """Project rows onto their principal axes, with scikit-learn's sign convention.

    Components beyond the rank of the training data are 0.
    """

    mean: Tensor
    axes: Tensor

    def __init__(self, column_count: int, component_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(column_count))
        self.register_buffer("axes", torch.eye(column_count, component_count))

    def fit(self, values: Tensor) -> None:
        mean = values.double().mean(dim=0)
        centred = values.double() - mean
        # Both Gram matrices give the same axes, so decompose the smaller one.
        is_wide = len(centred) < len(mean)
        gram = centred @ centred.T if is_wide else centred.T @ centred
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        rank = int((eigenvalues > _RANK_TOLERANCE * eigenvalues[-1].abs()).sum())
        axis_count = min(self.axes.shape[1], rank)
        axes = eigenvectors.flip(1)[:, :axis_count]
        if is_wide:
            axes = nn.functional.normalize(centred.T @ axes, dim=0)
        signs = axes.gather(0, axes.abs().argmax(dim=0, keepdim=True)).sign()
        self.mean.copy_(mean)
        self.axes.zero_()[:, :axis_count] = axes * signs

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) @ self.axes


def build_scaled_pca(pixel_count: int, component_count: int) -> list[nn.Module]:
    """Return the stages from images to their principal components, each scaled to [0, 1]."""
    return [
        nn.Flatten(),
        PrincipalComponents(pixel_count, component_count),
        MinMaxScaler(component_count),
    ]


class Divide(nn.Module):
    """Divide by a constant."""

    def __init__(self, divisor: float) -> None:
        super().__init__()
        self.divisor = divisor

    def forward(self, values: Tensor) -> Tensor:
        return values / self.divisor


class RunningStandardiser(nn.BatchNorm1d):
    """Batch normalisation without parameters, with an `eps` small enough for probabilities.

    A batch of one row is normalised with the running statistics, in training mode too.
    """

    def __init__(self, column_count: int) -> None:
        # The running variance starts at 1, far above that of a probability: hence the momentum.
        super().__init__(column_count, eps=1e-12, momentum=0.3, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        if len(input) > 1:
            return super().forward(input)
        return nn.functional.batch_norm(input, self.running_mean, self.running_var, eps=self.eps)


def build_standardiser(column_count: int, enabled: bool) -> list[nn.Module]:
    """Return a list of one `RunningStandardiser`, or an empty list if not `enabled`."""
    return [RunningStandardiser(column_count)] if enabled else []
