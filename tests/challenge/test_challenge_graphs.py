"""`graph-permanents` against the circuit that it models."""

import math

import pytest
import torch

import lightloom as ll
from lightloom.challenge._models.graphs import SuperpixelGraph, connect_nearest_vertices
from lightloom.challenge.graph_permanents import NORM_MARGIN, SubgraphPermanents


def test_each_vertex_is_connected_to_the_nearest_non_adjacent_one():
    points = torch.tensor([[[0, 0], [0, 1], [0, 3], [0, 7], [math.nan, math.nan]]])
    edges = connect_nearest_vertices(points)[0].triu().nonzero()
    assert edges.tolist() == [[0, 1], [0, 2], [1, 2], [2, 3]]


def test_first_vertex_lies_on_a_bright_pixel(digits):
    images = torch.from_numpy(digits.train.images[:20])
    graph = SuperpixelGraph(75, 10)
    rows, columns = graph.compute_centroids(images)[:, 0].round().long().T
    assert images[torch.arange(20), rows, columns].min() > 0.5
    assert graph(images).sum((1, 2)).tolist() == [20] * 20


@pytest.mark.parametrize("noise", [ll.Noise(), ll.Noise(transmittance=0.7, brightness=0.9)])
def test_probabilities_are_those_of_the_dilated_circuit(noise):
    graphs = connect_nearest_vertices(torch.rand(1, 4, 2, dtype=torch.float64))
    module = SubgraphPermanents(4, None).variant(noise)
    (probabilities,) = module.compute_probabilities(graphs)
    contraction = graphs[0] / (NORM_MARGIN * torch.linalg.matrix_norm(graphs[0], 2))
    circuit = ll.Circuit(8).block(ll.dilate(contraction))
    for members, probability in zip(module.members, probabilities, strict=True):
        state = [*members.long().tolist(), 0, 0, 0, 0]
        layer = ll.PhotonicLayer(circuit, state, ll.Outcomes([state]), noise, dtype=torch.float64)
        assert float(layer()) == pytest.approx(float(probability), abs=1e-12)
    assert probabilities.count_nonzero() > 3


def test_features_are_permutation_invariant_and_shots_converge_to_them():
    graphs = connect_nearest_vertices(torch.rand(5, 6, 2))
    permutation = torch.randperm(6)
    module = SubgraphPermanents(6, None)
    expected = module(graphs)
    torch.testing.assert_close(module(graphs[:, permutation][:, :, permutation]), expected)
    torch.testing.assert_close(module.variant(shots=10**12)(graphs), expected, atol=0.01, rtol=0)
    assert module.variant(shots=3)(graphs).sum() < expected.sum()


def test_variant_keeps_what_it_does_not_change():
    module = SubgraphPermanents(4, None).variant(ll.Noise(transmittance=0.5), shots=10)
    assert module.variant(shots=20).survival_probability == 0.5
    assert module.variant(ll.Noise()).shots == 10
    with pytest.raises(ValueError, match="shots must be"):
        module.variant(shots=0)
