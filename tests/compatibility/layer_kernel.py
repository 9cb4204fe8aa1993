"""A user-defined kernel module, which the stored estimators refer to by its import path."""

import torch


class LayerKernel(torch.nn.Module):
    """The inner product of the outputs of a layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, X, Y):
        return self.layer(X) @ self.layer(Y).T
