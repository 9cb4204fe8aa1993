from unittest.mock import Mock

import numpy as np
import perceval as pcvl
import pytest
import reference
import torch
from oracles import assert_close, build_perceval_circuit, sample_unitary

import lightloom as ll
from lightloom.fock.feedforward import branching


def test_pooling_matches_its_kraus_operators():
    side = 6
    half = 3
    rows = sample_unitary(side, 1)
    columns = sample_unitary(side, 2)
    dense = sample_unitary(side, 3)
    circuit = ll.Circuit(2 * side).block(rows).block(columns, side).pool()
    circuit = circuit.permute([mode // 2 + mode % 2 * side for mode in range(2 * side)]).block(
        dense
    )
    identity = np.eye(2 * side, dtype=int)
    basis = [identity[i] + identity[side + j] for i in range(side) for j in range(side)]
    layer = ll.PhotonicLayer(
        circuit, ll.AmplitudeEncoding(basis), heralds=dict.fromkeys(range(side, 2 * side), 0)
    )
    assert torch.equal(layer.outcomes, ll.fock_states(side, 2))

    image = torch.rand(side, side, dtype=torch.float64)
    state = rows @ (image / image.norm() + 0j) @ columns.T
    identity_before = torch.eye(side, dtype=torch.complex128)
    identity_after = torch.eye(half, dtype=torch.complex128)
    operators = [
        identity_before[::2],
        *(identity_after[i, :, None] * identity_before[2 * i + 1] for i in range(half)),
    ]
    expected = torch.zeros(side, side, dtype=torch.float64)
    for first in operators:
        for second in operators:
            pair = dense[:, :half] @ first @ state @ second.T @ dense[:, half:].T
            expected += (pair + pair.T).abs().square()
    expected /= 1 + torch.eye(side)
    values, success = layer.run(image.flatten())
    assert_close(values, expected[tuple(torch.triu_indices(side, side))])
    assert_close(success, 1)


@pytest.mark.parametrize("loss", [{}, {"transmittance": [0.9, 0.6, 0.8, 0.7, 1, 0.5]}])
def test_many_branches_that_end_in_shared_gates(loss, monkeypatch):
    final_segment = Mock(wraps=branching.FinalSegment)
    monkeypatch.setattr(branching, "FinalSegment", final_segment)
    circuit = (
        ll.Circuit(6)
        .block(sample_unitary(4))
        .bs(4)
        .encode()
        .mesh(depth=1, cell=("ry",))
        .pool()
        .mesh(depth=2, cell=("bs",))
    )
    layer = ll.PhotonicLayer(circuit, [1, 0, 0, 0, 1, 0], noise=ll.Noise(**loss)).double()
    assert {1, 2} <= {
        size for call in final_segment.call_args_list for size in np.count_nonzero(call.args[1], 1)
    }

    x = torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    expected = reference.compute_distribution(layer.bound_circuit(x[1]), [1, 0, 0, 0, 1, 0], loss)
    assert_close(
        layer(x)[1], [expected.get(tuple(outcome), 0) for outcome in layer.outcomes.tolist()]
    )
    assert_close(layer(x).sum(1), [1, 1])
    assert layer(x[:0]).shape == (0, layer.out_features)

    def evaluate(x, weights):
        return torch.func.functional_call(layer, {"weights": weights}, x)

    assert torch.autograd.gradcheck(
        evaluate, (x, layer.weights), fast_mode=True, check_forward_ad=True
    )


def test_feed_forward_matches_perceval():
    start = ll.Circuit(3).block(sample_unitary(3))
    rotation = ll.Circuit(2).bs(0, 0.8)
    circuit = start.measure([0], {1: ll.Circuit(3).then(rotation, 1)}, record=True)
    layer = ll.PhotonicLayer(circuit, [1, 1, 1], ll.Marginal([3, 1, 2])).double()

    processor = pcvl.Processor("SLOS", build_perceval_circuit(start))
    provider = pcvl.FFCircuitProvider(1, 0, pcvl.Circuit(2)).add_configuration(
        [1], build_perceval_circuit(rotation)
    )
    processor.add(0, pcvl.Detector.pnr()).add(0, provider)
    processor.min_detected_photons_filter(0)
    processor.with_input(pcvl.BasicState([1, 1, 1]))
    expected = {
        tuple(outcome): probability
        for outcome, probability in processor.probs(precision=0)["results"].items()
    }
    assert_close(
        layer(), [expected.get(tuple(outcome), 0) for outcome in layer.outcomes.tolist()], 1e-9
    )


def test_a_measurement_destroys_interference():
    refill = ll.Circuit(2).inject(0)
    circuit = ll.Circuit(2).bs(0).measure([0], {1: refill}).bs(0)
    assert_close(ll.PhotonicLayer(circuit, [1, 0]).double()(), [0.5, 0.5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda measured: ll.PhotonicLayer(measured.inject(1), [1, 0]), "mode 1 may hold photons"),
        (lambda measured: ll.PhotonicLayer(measured, [1, 0], ll.Amplitudes()), "pure state"),
        (lambda measured: ll.PhotonicLayer(measured, [1, 0]).unitary(), "has no unitary"),
        (
            lambda measured: ll.PhotonicLayer(
                measured.inject(0), [1, 0], noise=ll.Noise(overlaps=[[1]])
            ),
            "injected",
        ),
        (
            lambda _: ll.PhotonicLayer(
                ll.Circuit(24).pool(), [1] + [0] * 23, noise=ll.Noise(g2=0.1)
            ),
            "1,024 paths",
        ),
    ],
)
def test_invalid_combinations_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(ll.Circuit(2).bs(0).measure([0]))
