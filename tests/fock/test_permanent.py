"""Permanents against brute force, closed forms, The Walrus and Perceval."""

import math

import exqalibur
import numpy as np
import pytest
import thewalrus
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_close, compute_permanent, convert_to_array, sample_unitary, states
from torch.func import grad, hessian, jacfwd, jacrev, vmap

import lightloom as ll
from lightloom.backends.permanents import get_permanent_operation

TOLERANCE = {
    torch.float32: 2e-5,
    torch.complex64: 2e-5,
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
}


def sample_matrices(*shape, dtype=torch.complex128):
    return torch.randn(*shape, dtype=dtype)


def assert_relatively_close(actual, expected, tolerance=1e-12):
    expected = convert_to_array(expected)
    assert_close(actual, expected, tolerance * np.abs(expected).max())


def compute_gradient(A, **repeats):
    A = A.detach().requires_grad_()
    return torch.autograd.grad(ll.permanent(A, **repeats).real.sum(), A)[0]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("size", range(7))
def test_matches_brute_force(size, dtype):
    A = sample_matrices(19, size, size, dtype=dtype)
    values = ll.permanent(A)
    assert values.dtype == dtype
    assert_relatively_close(
        values, [compute_permanent(matrix.tolist()) for matrix in A], TOLERANCE[dtype]
    )


@pytest.mark.parametrize(
    ("size", "batch"), [(9, 37), (10, 1100), (11, 3), (13, 70), (16, 1), (19, 2)]
)
def test_matches_perceval(size, batch):
    A = sample_matrices(batch, size, size)
    expected = [exqalibur.permanent_cx(matrix, "glynn") for matrix in A.numpy()]
    assert_relatively_close(ll.permanent(A), expected, 1e-10)
    assert_relatively_close(ll.permanent(A.to(torch.complex64)), expected, 1e-4)


def test_matches_the_walrus():
    A = sample_unitary(12)
    assert_relatively_close(ll.permanent(A), thewalrus.perm(A.numpy()), 1e-10)


@given(st.data(), st.integers(1, 4), st.integers(1, 4), st.integers(0, 6))
def test_repeats_equal_expanded_rows_and_columns(data, height, width, size):
    rows, columns = (data.draw(states(side, size, size)) for side in (height, width))
    A = sample_matrices(height, width).requires_grad_()
    expanded = A[np.repeat(range(height), rows)][:, np.repeat(range(width), columns)]
    assert_close(ll.permanent(A, rows, columns), compute_permanent(expanded.tolist()), 1e-9)
    assert_close(
        compute_gradient(A, rows=rows, columns=columns),
        torch.autograd.grad(ll.permanent(expanded).real, A)[0],
        1e-9,
    )


def test_repeats_over_many_passes():
    rows = [3, 1, 2, 2, 4, 1, 2, 3]
    A = sample_matrices(2, 8, 18).requires_grad_()
    expected = ll.permanent(A[:, np.repeat(range(8), rows)])
    assert_relatively_close(ll.permanent(A, rows), expected, 1e-10)
    assert_relatively_close(ll.permanent(A.mT, columns=rows), expected, 1e-10)
    assert_relatively_close(
        compute_gradient(A, rows=rows), torch.autograd.grad(expected.real.sum(), A)[0], 1e-10
    )


def test_repeats_reach_sizes_that_distinct_rows_cannot():
    splitter = ll.Circuit(2).bs(0).unitary()
    amplitude = ll.permanent(splitter, [40, 40], [40, 40]) / float(math.factorial(40) ** 2)
    assert_relatively_close(amplitude.abs() ** 2, (math.comb(40, 20) / 2**40) ** 2, 1e-10)
    assert_relatively_close(
        ll.permanent(torch.ones(3, 150).double(), [100, 30, 20]), float(math.factorial(150)), 1e-10
    )
    assert_relatively_close(
        ll.permanent(torch.full((60, 2), 1 / 16), columns=[30, 30]),
        math.factorial(60) / 16**60,
        1e-6,
    )


def test_a_known_gradient():
    A = torch.arange(1.0, 10).view(3, 3)
    assert ll.permanent(A) == 450
    assert compute_gradient(A).tolist() == [[93, 78, 67], [42, 30, 22], [27, 18, 13]]


@pytest.mark.parametrize(
    "A",
    [
        [[1, -1, 0], [-1, 1, 2], [0, 0, -2]],
        [[0, 0, 0], [1, 2, 3], [4, 5, 6]],
        np.ones((4, 4)),
        np.zeros((2, 2)),
    ],
)
def test_the_gradient_where_sums_vanish(A):
    A = np.array(A, float)
    for matrix in (A, A.T):
        indices = range(len(A))
        minors = [
            [compute_permanent(np.delete(np.delete(matrix, i, 0), j, 1)) for j in indices]
            for i in indices
        ]
        assert_close(compute_gradient(torch.tensor(matrix)), minors)
        assert_close(jacfwd(ll.permanent)(torch.tensor(matrix)), minors)


@pytest.mark.parametrize(("size", "batch"), [(7, 21), (10, 2), (14, 1)])
def test_the_gradient_holds_the_minors(size, batch):
    A = sample_matrices(batch, size, size)
    others = [[k for k in range(size) if k != i] for i in range(size)]
    minors = torch.stack(
        [ll.permanent(A[:, rows][:, :, others].transpose(1, 2)) for rows in others], 1
    )
    assert_relatively_close(compute_gradient(A), minors.conj().resolve_conj(), 1e-11)
    assert_relatively_close(
        compute_gradient(A.to(torch.complex64)), minors.conj().resolve_conj(), 1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("repeats", [{}, {"rows": [2, 0, 2], "columns": [1, 2, 1]}])
def test_first_and_second_derivatives(dtype, repeats):
    A = sample_matrices(2, 3, 3, dtype=dtype).requires_grad_()
    assert torch.autograd.gradcheck(lambda A: ll.permanent(A, **repeats), A, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda A: ll.permanent(A, **repeats), A, fast_mode=True)


def test_function_transforms_and_compiling():
    A = sample_matrices(5, 4, 4, dtype=torch.float64)
    assert_close(vmap(ll.permanent)(A), ll.permanent(A))
    assert_close(vmap(grad(ll.permanent))(A), compute_gradient(A))
    assert_close(hessian(ll.permanent)(A[0]), jacrev(jacrev(ll.permanent))(A[0]))
    for repeats in ({}, {"rows": [2, 0, 1, 1]}):
        compiled = torch.compile(ll.permanent, fullgraph=True, backend="aot_eager")(
            A.requires_grad_(), **repeats
        )
        assert_close(compiled, ll.permanent(A, **repeats))
        assert_close(torch.autograd.grad(compiled.sum(), A)[0], compute_gradient(A, **repeats))


def compute_reference_permanent(A):
    rows = torch.view_as_real(A + 0j).reshape(1, -1)
    return get_permanent_operation((1,) * len(A)).evaluate_reference(rows, rows.new_empty(0))[0, 0]


@pytest.mark.parametrize("function", [ll.permanent, compute_reference_permanent])
def test_badly_scaled_rows_and_columns(function):
    A = torch.rand(6, 6)
    scales = torch.tensor([1e30, 1e30, 1e-30, 1e-30, 1e8, 1e-8])
    assert_relatively_close(function(A * scales), ll.permanent(A.double()), 1e-5)
    assert_relatively_close(function(A * scales[:, None]), ll.permanent(A.double()), 1e-5)
    large = torch.full((12, 12), 250.0)  # Its first term overflows.
    assert_relatively_close(function(large), math.factorial(12) * 250.0**12, 1e-5)


def test_single_precision_over_a_million_terms():
    assert_relatively_close(ll.permanent(torch.ones(21, 21)), float(math.factorial(21)), 1e-3)
    A = sample_unitary(42)[:21, :21]
    assert_relatively_close(ll.permanent(A.to(torch.complex64)), ll.permanent(A), 1e-4)


@pytest.mark.parametrize(
    "shape", [(0, 3, 3), (2, 0, 4, 4), (2, 3, 0, 0), (0, 14, 14), (2, 1, 3, 2, 2)]
)
def test_any_batch_shape(shape):
    A = sample_matrices(*shape)
    assert ll.permanent(A).shape == shape[:-2]
    assert compute_gradient(A).shape == shape
    assert ll.permanent(A.to("meta")).shape == shape[:-2]


def test_input_types():
    for A in (
        [[1, 2], [3, 4]],
        [[1.0, 2.0], [3.0, 4.0]],
        np.array([[3, 4], [1, 2]])[::-1],
        torch.tensor([[1, 2], [3, 4]]),
    ):
        assert (ll.permanent(A).dtype, ll.permanent(A)) == (torch.float64, 10)
    assert ll.permanent([[1j]]).dtype == torch.complex128
    assert ll.permanent(torch.ones(3, 3, dtype=torch.bfloat16)).dtype == torch.bfloat16
    A = sample_matrices(4, 4)
    assert_close(ll.permanent(A.mH), ll.permanent(A).conj().resolve_conj())


def test_a_nan_stays_in_its_matrix():
    A = sample_matrices(5, 4, 4)
    A[2, 1, 1] = torch.nan
    assert ll.permanent(A).isnan().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("shape", [(17, 17), (3000, 6, 6)])
def test_results_do_not_depend_on_threads(shape):
    A = sample_matrices(*shape, dtype=torch.complex64)
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(torch.cat([ll.permanent(A).flatten(), compute_gradient(A).flatten()]))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([torch.ones(2, 3)], ValueError, r"A must be shaped \(..., n, n\), got \(2, 3\)"),
        ([torch.ones(3)], ValueError, "A must be a matrix"),
        (["matrix"], TypeError, "A must be a tensor or an array of numbers"),
        (
            [torch.ones(2, 2), [1, 1, 0]],
            ValueError,
            "rows must hold a count for each of the 2 rows",
        ),
        (
            [torch.ones(2, 2), [1, 2]],
            ValueError,
            "rows and columns must have equal sums, got 3 and 2",
        ),
        ([torch.ones(2, 2), None, [3, -1]], ValueError, r"columns\[1\] must be between 0 and 300"),
        ([torch.ones(2, 2), [1.5, 0.5]], TypeError, r"rows\[0\] must be an integer"),
        (
            [torch.ones(41, 41)],
            ValueError,
            "1.1e\\+12 terms, but the limit is 5.5e\\+11: that of 40 distinct rows",
        ),
        ([torch.ones(2, 2), [200, 200], [200, 200]], ValueError, "size 400, but the limit is 300"),
    ],
)
def test_errors_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        ll.permanent(*arguments)
