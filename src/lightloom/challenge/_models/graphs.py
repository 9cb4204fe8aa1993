"""Convert an image to a small graph on its brightest superpixels."""

import math

import numpy as np
import torch
from torch import Tensor, nn


class SuperpixelGraph(nn.Module):
    """Map images to adjacency matrices.

    If an image has fewer than `vertex_count` superpixels, the remaining vertices are isolated.
    """

    def __init__(self, superpixel_count: int, vertex_count: int) -> None:
        super().__init__()
        self.superpixel_count = superpixel_count
        self.vertex_count = vertex_count

    def compute_centroids(self, images: Tensor) -> Tensor:
        """Return the (row, column) of each vertex, brightest first, and NaN for missing vertices.

        The shape is (image_count, vertex_count, 2).
        """
        from skimage.segmentation import slic

        pixels = images.double().numpy(force=True)
        coordinates = np.indices(pixels.shape[1:]).reshape(2, -1)
        centroids = np.full((len(pixels), self.vertex_count, 2), math.nan)
        for index, image in enumerate(pixels):
            segments = slic(
                image, self.superpixel_count, compactness=0.25, channel_axis=None, start_label=0
            ).ravel()
            # The mean brightness, row and column of each superpixel.
            sums = [np.bincount(segments, values) for values in (image.ravel(), *coordinates)]
            means = np.stack(sums) / np.bincount(segments)
            brightest = np.argsort(-means[0], kind="stable")[: self.vertex_count]
            centroids[index, : len(brightest)] = means[1:, brightest].T
        return torch.from_numpy(centroids)

    def forward(self, images: Tensor) -> Tensor:
        return connect_nearest_vertices(self.compute_centroids(images)).to(images)


def connect_nearest_vertices(points: Tensor) -> Tensor:
    """Connect each vertex in turn to the nearest vertex that is not yet adjacent to it.

    A tie goes to the lower index. `points` (graph_count, vertex_count, 2) give adjacency matrices.
    """
    distances = (points[:, :, None] - points[:, None]).square().sum(-1).nan_to_num(math.inf)
    distances.diagonal(dim1=1, dim2=2).fill_(math.inf)
    adjacency = torch.zeros_like(distances)
    for vertex in range(points.shape[1]):
        min_distances, nearest = distances[:, vertex].min(dim=1)
        graphs = min_distances.isfinite().nonzero()[:, 0]
        for edge in ((vertex, nearest[graphs]), (nearest[graphs], vertex)):
            adjacency[graphs, *edge] = 1
            distances[graphs, *edge] = math.inf
    return adjacency
