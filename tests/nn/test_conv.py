"""`PhotonicConv2d` against `unfold` and `Conv2d`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, build_encoding_circuit

import lightloom as ll


def integer_pairs(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@given(
    channels=st.integers(1, 2),
    size=integer_pairs(1, 3),
    stride=integer_pairs(1, 3),
    padding=integer_pairs(0, 2),
    dilation=integer_pairs(1, 2),
)
def test_patches_are_those_of_unfold(channels, size, stride, padding, dilation):
    circuit = ll.Circuit(3)
    for index in range(channels * size[0] * size[1]):
        circuit = circuit.bs(index % 2, ll.Feature(index)).ps(1, ll.Weight())
    layer = ll.PhotonicLayer(circuit, [1, 1, 0]).double()
    images = torch.rand(2, channels, 6, 7, dtype=torch.float64, requires_grad=True)
    values = ll.PhotonicConv2d(layer, size, stride, padding, dilation)(images)
    expected = layer(torch.nn.functional.unfold(images, size, dilation, padding, stride).mT).mT
    classical = torch.nn.Conv2d(channels, 6, size, stride, padding, dilation)
    assert values.shape == classical(images.float()).shape
    assert_close(values.view(2, 6, -1), expected)
    gradient = torch.autograd.grad(values.sin().sum(), images)[0]
    assert_close(gradient, torch.autograd.grad(expected.sin().sum(), images)[0])


def test_a_projection_and_any_batch_shape():
    layer = ll.PhotonicLayer(build_encoding_circuit(5), [1, 0, 1, 0, 0], ll.MeanCounts())
    conv = ll.PhotonicConv2d(layer, 3, in_channels=4)
    images = torch.rand(2, 3, 4, 5, 5)
    assert_close(conv(images)[1, 2], conv(images[1, 2]), 1e-6)
    assert_close(
        conv(images)[0, 0, :, 1, 2], conv.layer(conv.projection(images[0, 0])[:, 1, 2]), 1e-6
    )
    assert_close(
        torch.compile(conv, fullgraph=True, backend="aot_eager")(images), conv(images), 1e-6
    )
    assert conv(images[:0]).shape == (0, 3, 5, 3, 3)


def test_a_strided_pointwise_projection_matches_conv2d():
    layer = ll.PhotonicLayer(build_encoding_circuit(3), [1, 1, 0], ll.MeanCounts()).double()
    conv = ll.PhotonicConv2d(layer, 1, stride=(2, 3), padding=1, in_channels=4)
    images = torch.rand(2, 4, 5, 7, dtype=torch.float64)
    expected = layer(conv.projection(images).movedim(1, -1)).movedim(-1, 1)
    assert_close(conv(images.to(memory_format=torch.channels_last)), expected)


def test_patches_as_amplitudes():
    conv = ll.PhotonicConv2d(ll.PhotonicLayer(ll.Circuit(4), ll.AmplitudeEncoding(1)), 2)
    images = torch.rand(1, 2, 2)
    assert_close(conv(images).flatten(), images.flatten().square() / images.square().sum(), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: ll.PhotonicConv2d(layer, 3), "patches of 9 numbers"),
        (lambda layer: ll.PhotonicConv2d(layer, 2, stride=0), "stride must be at least 1"),
        (
            lambda layer: ll.PhotonicConv2d(layer, 2)(torch.rand(2, 3, 3)),
            r"images .* \(..., 1, height, width\)",
        ),
        (lambda layer: ll.PhotonicConv2d(layer, 2)(torch.rand(1, 1, 3)), "smaller than a patch"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(ll.PhotonicLayer(build_encoding_circuit(4), [1, 0, 1, 0]))
