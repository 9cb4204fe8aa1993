"""Kernels that apply a program's gates to columns held in registers, and their adjoint.

A segment is a fold, or the part of the circuit that differs between samples. Each Triton program
takes one segment, one `split` of its column blocks, and the samples `worker`,
`worker + worker_count`, ... `SegmentTables` describes the tables.
"""

import triton.language as tl

from lightloom.backends.cuda.language import (
    accumulate_complex,
    get_program_id,
    inline,
    kernel,
    load_complex,
    mask_if,
    store_complex,
)

# A stage is a matrix from the constants, the folds or the sample's row; or one layer of gates.
CONSTANT, FOLDED, ROW, GATE_LAYER = (tl.constexpr(kind) for kind in range(4))
_COPY_BLOCK = tl.constexpr(128)


@inline
def _load_assignment(
    segments: tl.tensor, split_count: tl.tensor, worker_count: tl.tensor
) -> tl.tensor:
    """Return this program's worker and split, and the six fields of its segment."""
    program = get_program_id()
    record = segments + program // (split_count * worker_count) * 6
    segment = (
        tl.load(record),
        tl.load(record + 1),
        tl.load(record + 2),
        tl.load(record + 3),
        tl.load(record + 4),
        tl.load(record + 5),
    )
    return program % worker_count, program // worker_count % split_count, segment


@inline
def _load_matrix_entries(
    kind: tl.tensor, offset: tl.tensor, mask: tl.tensor, constants: tl.tensor, variables: tl.tensor
) -> tl.tensor:
    fixed_re, fixed_im = load_complex(constants + offset, 1, mask_if(kind == CONSTANT, mask))
    re, im = load_complex(variables + offset, 1, mask_if(kind != CONSTANT, mask))
    return fixed_re + re.to(fixed_re.dtype), fixed_im + im.to(fixed_re.dtype)


@inline
def _load_gate_layer(
    stage: tl.tensor,
    indices: tl.tensor,
    coefficients: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    weight_count: tl.tensor,
) -> tl.tensor:
    """Return pointers to the layer's tables, and each mode's angle slot, cosine and sine.

    `indices` and `coefficients` are columns of pointers, one for each mode.
    """
    layer = tl.load(stage + 1)
    height: tl.constexpr = indices.shape[0]
    indices += layer * (3 * height)
    coefficients += layer * (7 * height)
    slot = tl.load(indices + height)
    cosine = tl.load(coefficients + height)
    sine = tl.load(coefficients + 2 * height)
    if tl.load(stage + 2) != 0:
        value = tl.load(weights + slot, (slot >= 0) & (slot < weight_count), 0.0)
        value += tl.load(row + (slot - weight_count), slot >= weight_count, 0.0)
        angle = value.to(sine.dtype) * tl.load(coefficients)
        cosine *= tl.cos(angle)
        sine += tl.sin(angle)
    return indices, coefficients, slot, cosine, sine


@inline
def _gather_modes(values: tl.tensor, modes: tl.tensor) -> tl.tensor:
    """Return `values[modes[i], j]` for each entry (i, j).

    Triton gathers along a matrix axis within one warp, with code that grows as the square of the
    axis length. Gathers from a vector go through shared memory.
    """
    if values.shape[0] <= 64:
        gathered = tl.gather(values, tl.broadcast_to(modes, values.shape), 0)
    else:
        index = modes * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
        flat = tl.gather(values.reshape(values.numel), index.reshape(values.numel), 0)
        gathered = flat.reshape(values.shape)
    return gathered


@inline
def _apply_gate_layer(
    re: tl.tensor,
    im: tl.tensor,
    indices: tl.tensor,
    coefficients: tl.tensor,
    cosine: tl.tensor,
    sine: tl.tensor,
) -> tl.tensor:
    """Return the columns after the layer, and its generator times the columns before it.

    The formula is that of `GateLayers`. Negating `sine` inverts the layer.
    """
    height: tl.constexpr = indices.shape[0]
    partner = tl.load(indices)
    partner_re = _gather_modes(re, partner)
    partner_im = _gather_modes(im, partner)
    diagonal = tl.load(coefficients + 3 * height)
    cross_re = tl.load(coefficients + 4 * height)
    cross_im = tl.load(coefficients + 5 * height)
    is_swap = tl.load(coefficients + 6 * height)
    d_re = cross_re * partner_re - cross_im * partner_im - diagonal * im
    d_im = cross_re * partner_im + cross_im * partner_re + diagonal * re
    new_re = cosine * re + sine * d_re + is_swap * partner_re
    new_im = cosine * im + sine * d_im + is_swap * partner_im
    return new_re, new_im, d_re, d_im


@inline
def _select_row(re: tl.tensor, im: tl.tensor, mode: tl.tensor) -> tl.tensor:
    index = tl.full((re.shape[0], 1), 0, tl.int32) + mode.to(tl.int32)
    return _gather_modes(re, index), _gather_modes(im, index)


@inline
def _apply_matrix(
    re: tl.tensor,
    im: tl.tensor,
    stage: tl.tensor,
    constants: tl.tensor,
    folded: tl.tensor,
    ADJOINT: tl.constexpr,
) -> tl.tensor:
    kind = tl.load(stage)
    start = tl.load(stage + 1)
    first_mode = tl.load(stage + 2)
    span = tl.load(stage + 3)
    mode = tl.arange(0, re.shape[0])[:, None] - first_mode
    in_span = (mode >= 0) & (mode < span)
    new_re = tl.where(in_span, 0.0, re)
    new_im = tl.where(in_span, 0.0, im)
    for inner in range(span):
        x_re, x_im = _select_row(re, im, first_mode + inner)
        offset = start + 2 * (inner * span + mode if ADJOINT else mode * span + inner)
        m_re, m_im = _load_matrix_entries(kind, offset, in_span, constants, folded)
        m_im = -m_im if ADJOINT else m_im
        new_re = new_re + m_re * x_re - m_im * x_im
        new_im = new_im + m_re * x_im + m_im * x_re
    return new_re, new_im


@inline
def _get_sample_offset(sample: tl.tensor, size: tl.tensor, lane_count: tl.tensor) -> tl.tensor:
    """Return where a sample starts in an array shaped [tile, `size` reals, lane]."""
    return sample // lane_count * size * lane_count + sample % lane_count


@inline
def _get_entry_offset(
    mode: tl.tensor,
    column: tl.tensor,
    mode_count: tl.tensor,
    width: tl.tensor,
    column_major: tl.tensor,
) -> tl.tensor:
    return 2 * tl.where(column_major != 0, column * mode_count + mode, mode * width + column)


@kernel()
def apply_gates(
    results: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    folded: tl.tensor,
    segments: tl.tensor,
    stages: tl.tensor,
    indices: tl.tensor,
    coefficients: tl.tensor,
    constants: tl.tensor,
    gains: tl.tensor,
    mode_count: tl.int64,
    weight_count: tl.int64,
    feature_count: tl.int64,
    extra_count: tl.int64,
    size: tl.int64,
    column_major: tl.int64,
    lane_count: tl.int64,
    batch_size: tl.int64,
    split_count: tl.int64,
    worker_count: tl.int64,
    MODES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write each sample's columns, then its last `extra_count` features times their gains.

    Padding lanes repeat the last sample.
    """
    worker, split, segment = _load_assignment(segments, split_count, worker_count)
    first_stage, last_stage, width, source_kind, source_start, result_start = segment
    mode = tl.arange(0, MODES)[:, None]
    padded_size = (batch_size + lane_count - 1) // lane_count * lane_count
    for sample in range(worker, padded_size, worker_count):
        row = rows + tl.minimum(sample, batch_size - 1) * feature_count
        output = results + result_start + _get_sample_offset(sample, size, lane_count)
        for block in range(split * COLUMNS, width, split_count * COLUMNS):
            column = block + tl.arange(0, COLUMNS)[None, :]
            mask = (mode < mode_count) & (column < width)
            variables = row if source_kind == ROW else folded
            source_offset = source_start + 2 * (mode * width + column)
            re, im = _load_matrix_entries(source_kind, source_offset, mask, constants, variables)
            for stage_index in range(first_stage, last_stage):
                stage = stages + 4 * stage_index
                if tl.load(stage) == GATE_LAYER:
                    layer_indices, layer_coefficients, _slot, cosine, sine = _load_gate_layer(
                        stage, indices + mode, coefficients + mode, weights, row, weight_count
                    )
                    re, im, _d_re, _d_im = _apply_gate_layer(
                        re, im, layer_indices, layer_coefficients, cosine, sine
                    )
                else:
                    re, im = _apply_matrix(re, im, stage, constants, folded, False)
            entry = _get_entry_offset(mode, column, mode_count, width, column_major)
            store_complex(output + entry * lane_count, lane_count, re, im, mask)
        for first_extra in range(split * _COPY_BLOCK, extra_count, split_count * _COPY_BLOCK):
            extra = first_extra + tl.arange(0, _COPY_BLOCK)
            in_range = extra < extra_count
            value = tl.load(row + (feature_count - extra_count) + extra, in_range)
            value *= tl.load(gains + extra // 2, in_range)
            tl.store(output + (size - extra_count + extra) * lane_count, value, in_range)


@inline
def _initialise_sums(
    sums: tl.tensor, count: tl.tensor, source: tl.tensor, copied_count: tl.tensor
) -> None:
    """Copy the first `copied_count` sums from `source`, and zero the others."""
    for block in range(0, count, _COPY_BLOCK):
        index = block + tl.arange(0, _COPY_BLOCK)
        tl.store(sums + index, tl.load(source + index, index < copied_count, 0.0), index < count)


@kernel()
def backpropagate_gates(
    row_sums: tl.tensor,
    shared_sums: tl.tensor,
    gradient: tl.tensor,
    carried_count: tl.int64,
    shared_size: tl.int64,
    results: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    folded: tl.tensor,
    segments: tl.tensor,
    stages: tl.tensor,
    indices: tl.tensor,
    coefficients: tl.tensor,
    constants: tl.tensor,
    gains: tl.tensor,
    mode_count: tl.int64,
    weight_count: tl.int64,
    feature_count: tl.int64,
    extra_count: tl.int64,
    size: tl.int64,
    column_major: tl.int64,
    lane_count: tl.int64,
    batch_size: tl.int64,
    split_count: tl.int64,
    worker_count: tl.int64,
    MODES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Invert the gates one layer at a time, from `results` and their `gradient`.

    It writes `row_sums`, shaped [split, sample, feature], and one row of `shared_sums` for each
    program, laid out as `folded` is. Program 0's row starts from the first `carried_count` values
    of `gradient`.
    """
    worker, split, segment = _load_assignment(segments, split_count, worker_count)
    first_stage, last_stage, width, source_kind, source_start, result_start = segment
    program = get_program_id()
    mode = tl.arange(0, MODES)[:, None]
    shared = shared_sums + program * shared_size
    _initialise_sums(shared, shared_size, gradient, tl.where(program == 0, carried_count, 0))
    for sample in range(worker, batch_size, worker_count):
        row = rows + sample * feature_count
        start = result_start + _get_sample_offset(sample, size, lane_count)
        sums = row_sums + (split * batch_size + sample) * feature_count
        _initialise_sums(sums, feature_count - extra_count, gradient, carried_count * 0)
        for first_extra in range(0, extra_count, _COPY_BLOCK):
            extra = first_extra + tl.arange(0, _COPY_BLOCK)
            is_owned = mask_if(split == 0, extra < extra_count)
            extra_offset = start + (size - extra_count + extra) * lane_count
            value = tl.load(gradient + extra_offset, is_owned, 0.0)
            value *= tl.load(gains + extra // 2, is_owned, 0.0)
            tl.store(sums + (feature_count - extra_count) + extra, value, extra < extra_count)
        tl.debug_barrier()
        for block in range(split * COLUMNS, width, split_count * COLUMNS):
            column = block + tl.arange(0, COLUMNS)[None, :]
            mask = (mode < mode_count) & (column < width)
            entry = _get_entry_offset(mode, column, mode_count, width, column_major)
            re, im = load_complex(results + start + entry * lane_count, lane_count, mask)
            g_re, g_im = load_complex(gradient + start + entry * lane_count, lane_count, mask)
            precision: tl.constexpr = coefficients.dtype.element_ty
            re = re.to(precision)
            im = im.to(precision)
            g_re = g_re.to(precision)
            g_im = g_im.to(precision)
            for inverted_count in range(last_stage - first_stage):
                stage = stages + 4 * (last_stage - 1 - inverted_count)
                if tl.load(stage) == GATE_LAYER:
                    layer_indices, layer_coefficients, slot, cosine, sine = _load_gate_layer(
                        stage, indices + mode, coefficients + mode, weights, row, weight_count
                    )
                    re, im, d_re, d_im = _apply_gate_layer(
                        re, im, layer_indices, layer_coefficients, cosine, -sine
                    )
                    derivative = tl.sum(g_re * d_re + g_im * d_im, 1, keep_dims=True)
                    derivative *= tl.load(layer_coefficients)
                    g_re, g_im, d_re, d_im = _apply_gate_layer(
                        g_re, g_im, layer_indices, layer_coefficients, cosine, -sine
                    )
                    # Modes that share an angle add to its gradient in separate rounds.
                    for round_index in range(tl.load(stage + 2)):
                        total = tl.where(
                            slot < weight_count, shared + slot, sums + (slot - weight_count)
                        )
                        in_round = tl.load(layer_indices + 2 * MODES) == round_index
                        tl.store(total, tl.load(total, in_round) + derivative, in_round)
                        tl.debug_barrier()
                else:
                    re, im = _apply_matrix(re, im, stage, constants, folded, True)
                    if tl.load(stage) == FOLDED:  # A fold spans all modes.
                        for inner in range(mode_count):
                            x_re, x_im = _select_row(re, im, mode_count * 0 + inner)
                            m_re = tl.sum(g_re * x_re + g_im * x_im, 1, keep_dims=True)
                            m_im = tl.sum(g_im * x_re - g_re * x_im, 1, keep_dims=True)
                            target = shared + tl.load(stage + 1) + 2 * (mode * mode_count + inner)
                            accumulate_complex(
                                target, m_re, m_im, mode < mode_count, mode_count > 0
                            )
                    g_re, g_im = _apply_matrix(g_re, g_im, stage, constants, folded, True)
            source = (sums if source_kind == ROW else shared) + source_start
            is_variable = mask_if(source_kind != CONSTANT, mask)
            accumulate_complex(
                source + 2 * (mode * width + column), g_re, g_im, is_variable, mode_count > 0
            )
            tl.debug_barrier()
