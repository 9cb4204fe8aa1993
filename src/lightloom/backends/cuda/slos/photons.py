"""Kernels that multiply polynomials by linear forms, and their adjoint.

Arrays are [tile, index, re/im, lane], and a lane is a sample. Each program takes one tile,
`sequential_count` registers in order, and of each register the state blocks `part`,
`part + part_count`, ... `CudaExpansionPlan` describes the tables. Inner loops prefetch the next
indices before they use the current values, so that the two latencies overlap.
"""

import triton.language as tl

from lightloom.backends.cuda.language import (
    get_program_id,
    inline,
    kernel,
    load_complex,
    mask_if,
    store_complex,
)


@inline
def _get_assignment(
    first_register: tl.tensor, parallel_register_count: tl.tensor, part_count: tl.tensor
) -> tl.tensor:
    """Return this program's tile, first register and part. Tiles vary slowest, for locality."""
    program = get_program_id()
    tile = program // (part_count * parallel_register_count)
    register = first_register + program // part_count % parallel_register_count
    return tile, register, program % part_count


@inline
def _load_register(record: tl.tensor, window_stop: tl.tensor) -> tl.tensor:
    """Return its offset, its end within the window, its table's start and rows, and its steps."""
    return (
        tl.load(record),
        tl.minimum(tl.load(record + 1), window_stop),
        tl.load(record + 2),
        tl.load(record + 3),
        tl.load(record + 4),
        tl.load(record + 5),
    )


@inline
def _transfer_outcomes(
    re: tl.tensor,
    im: tl.tensor,
    results: tl.tensor,
    first_outcome: tl.tensor,
    remaining_count: tl.tensor,
    sample_mask: tl.tensor,
    backward: tl.tensor,
    AMPLITUDES: tl.constexpr,
) -> tl.tensor:
    """Write a block of outcomes to each sample's row, or return the amplitudes' gradient."""
    WIDTH: tl.constexpr = 2 if AMPLITUDES else 1
    offset = tl.arange(0, WIDTH * re.shape[0])[None, :]
    pointer = results + WIDTH * first_outcome + offset
    mask = sample_mask & (offset < WIDTH * remaining_count)
    if backward == 0:
        if AMPLITUDES:
            tl.store(pointer, tl.join(tl.trans(re), tl.trans(im)).reshape(pointer.shape), mask)
        else:
            tl.store(pointer, tl.trans(re * re + im * im), mask)
    elif AMPLITUDES:
        g_re, g_im = tl.split(tl.load(pointer, mask, 0.0).reshape(re.shape[1], re.shape[0], 2))
        re = tl.trans(g_re)
        im = tl.trans(g_im)
    else:
        factor = 2 * tl.trans(tl.load(pointer, mask, 0.0))
        re *= factor
        im *= factor
    return re, im


@kernel("workspace", "inputs")
def expand_forward(
    workspace: tl.tensor,
    inputs: tl.tensor,
    results: tl.tensor,
    table: tl.tensor,
    norms: tl.tensor,
    registers: tl.tensor,
    steps: tl.tensor,
    gains: tl.tensor,
    window_start: tl.int64,
    window_stop: tl.int64,
    first_register: tl.int64,
    parallel_register_count: tl.int64,
    sequential_count: tl.int64,
    part_count: tl.int64,
    state_count: tl.int64,
    input_count: tl.int64,
    last_register: tl.int64,
    batch_size: tl.int64,
    backward: tl.int64,
    AMPLITUDES: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill registers, writing `last_register` to `results` instead.

    If `backward`, `results` holds the gradient, and `last_register` receives its cotangent.
    """
    STRIDE: tl.constexpr = 2 * LANES
    tile, own_register, part = _get_assignment(first_register, parallel_register_count, part_count)
    lane = tl.arange(0, LANES)[None, :]
    values = workspace + tile * state_count * STRIDE + lane
    factors = inputs + tile * input_count * STRIDE + lane
    for register in range(own_register, own_register + sequential_count):
        offset, end, table_start, table_rows, first_step, last_step = _load_register(
            registers + 6 * register, window_stop
        )
        gain = tl.load(gains + register)
        size = end - window_start
        constant_term = (first_step == last_step).to(gain.dtype)
        is_last = register == last_register
        if AMPLITUDES:  # Their cotangent does not depend on their values.
            last_step = tl.where(is_last & (backward != 0), first_step, last_step)
        for block in range(part * BLOCK, size, part_count * BLOCK):
            index = block + tl.arange(0, BLOCK)[:, None]
            mask = index < size
            im = tl.full((BLOCK, LANES), 0.0, gain.dtype)
            re = im + constant_term
            for step in range(first_step, last_step):
                source = values + tl.load(steps + 5 * step) * STRIDE
                factor = factors + tl.load(steps + 5 * step + 1) * STRIDE
                is_form = tl.load(steps + 5 * step + 2) != 0
                table_mask = mask_if(is_form, mask)
                same_state = tl.where(mask, window_start + index, -1).to(table.dtype.element_ty)
                entry = table + table_start + index
                edge_count = tl.where(is_form, table_rows // 2, 1)
                parent = tl.load(entry, table_mask, same_state)
                mode = tl.load(entry + size, table_mask, 0)
                for next_edge in range(1, edge_count + 1):
                    has_edge = parent >= 0
                    c_re, c_im = load_complex(
                        source + parent.to(tl.int64) * STRIDE, LANES, has_edge
                    )
                    u_re, u_im = load_complex(factor + mode.to(tl.int64) * STRIDE, LANES, has_edge)
                    next_entry = entry + 2 * next_edge * size
                    has_next = mask_if(edge_count > next_edge, mask)
                    parent = tl.load(next_entry, has_next, -1)
                    mode = tl.load(next_entry + size, has_next, 0)
                    re = re + u_re * c_re - u_im * c_im
                    im = im + u_re * c_im + u_im * c_re
            if is_last:
                norm = tl.load(norms + index, mask, 0.0) * gain
                sample = tile * LANES + tl.arange(0, LANES)[:, None]
                outcome_count = tl.load(registers + 6 * last_register + 1)
                re, im = _transfer_outcomes(
                    re * norm,
                    im * norm,
                    results,
                    sample * outcome_count + (window_start + block),
                    size - block,
                    sample < batch_size,
                    backward,
                    AMPLITUDES,
                )
                re *= norm
                im *= norm
            else:
                re *= gain
                im *= gain
            if (register != last_register) | (backward != 0):
                target = values + (offset + window_start + index) * STRIDE
                store_complex(target, LANES, re, im, mask)
        tl.debug_barrier()


@kernel("workspace", "inputs", "partial_gradients")
def expand_backward(
    workspace: tl.tensor,
    inputs: tl.tensor,
    partial_gradients: tl.tensor,
    table: tl.tensor,
    registers: tl.tensor,
    steps: tl.tensor,
    gains: tl.tensor,
    window_start: tl.int64,
    window_stop: tl.int64,
    first_register: tl.int64,
    parallel_register_count: tl.int64,
    sequential_count: tl.int64,
    part_count: tl.int64,
    state_count: tl.int64,
    input_count: tl.int64,
    partial_count: tl.int64,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Replace registers by their cotangents times their gains, and sum the inputs' gradients."""
    STRIDE: tl.constexpr = 2 * LANES
    tile, own_register, part = _get_assignment(first_register, parallel_register_count, part_count)
    lane = tl.arange(0, LANES)[None, :]
    values = workspace + tile * state_count * STRIDE + lane
    # A factor loaded as one row would get another layout, and the block be converted to match it.
    factors = tl.broadcast_to(inputs + tile * input_count * STRIDE + lane, (BLOCK, LANES))
    sums = partial_gradients + (tile * partial_count + part) * STRIDE + lane
    for finished_count in range(sequential_count):
        register = own_register + sequential_count - 1 - finished_count
        offset, end, table_start, mode_count, first_step, last_step = _load_register(
            registers + 6 * register, window_stop
        )
        gain = tl.load(gains + register)
        size = end - window_start
        for block in range(part * BLOCK, size, part_count * BLOCK):
            index = block + tl.arange(0, BLOCK)[:, None]
            mask = index < size
            source = values + (offset + window_start + index) * STRIDE
            c_re, c_im = load_complex(source, LANES, mask)
            re = tl.full((BLOCK, LANES), 0.0, gain.dtype)
            im = re
            for step in range(first_step, last_step):
                target = values + tl.load(steps + 5 * step) * STRIDE
                factor = factors + tl.load(steps + 5 * step + 1) * STRIDE
                is_form = tl.load(steps + 5 * step + 2) != 0
                first_partial = tl.load(steps + 5 * step + 3)
                partial_stride = tl.load(steps + 5 * step + 4)
                same_state = tl.where(mask, window_start + index, -1).to(table.dtype.element_ty)
                entry = table + table_start + index
                edge_count = tl.where(is_form, mode_count, 1)
                child = tl.load(entry, mask_if(is_form, mask), same_state)
                is_initialised = mask_if(window_start + block > part * BLOCK, lane < LANES)
                for mode in range(edge_count):
                    total = sums + (first_partial + mode * partial_stride) * STRIDE
                    old_re, old_im = load_complex(total, LANES, is_initialised)
                    has_edge = child >= 0
                    g_re, g_im = load_complex(target + child.to(tl.int64) * STRIDE, LANES, has_edge)
                    u_re, u_im = load_complex(factor + mode * STRIDE, LANES, has_edge)
                    has_next = mask_if(edge_count > mode + 1, mask)
                    child = tl.load(entry + (mode + 1) * size, has_next, -1)
                    re = re + u_re * g_re + u_im * g_im
                    im = im + u_re * g_im - u_im * g_re
                    d_re = tl.sum(c_re * g_re + c_im * g_im, 0, keep_dims=True)
                    d_im = tl.sum(c_re * g_im - c_im * g_re, 0, keep_dims=True)
                    store_complex(total, LANES, old_re + d_re, old_im + d_im, lane < LANES)
            tl.debug_barrier()
            store_complex(source, LANES, re * gain, im * gain, mask)
        tl.debug_barrier()


@kernel("totals", "partial_gradients")
def reduce_gradients(
    totals: tl.tensor,
    partial_gradients: tl.tensor,
    bounds: tl.tensor,
    input_count: tl.int64,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the partial gradients from `bounds[i]` to `bounds[i + 1]` into that of input i."""
    STRIDE: tl.constexpr = 2 * LANES
    program = get_program_id()
    tile = program // input_count
    input_index = program % input_count
    lane = tl.arange(0, STRIDE)
    partials = partial_gradients + tile * tl.load(bounds + input_count) * STRIDE
    end = tl.load(bounds + input_index + 1)
    total = tl.full((BLOCK, STRIDE), 0.0, totals.dtype.element_ty)
    for block in range(tl.load(bounds + input_index), end, BLOCK):
        index = block + tl.arange(0, BLOCK).to(tl.int64)[:, None]
        total += tl.load(partials + index * STRIDE + lane[None, :], index < end, 0.0)
    tl.store(totals + program * STRIDE + lane, tl.sum(total, 0))
