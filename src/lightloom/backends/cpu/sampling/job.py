"""The records and the random numbers that both layouts of Clifford and Clifford's sampler use.

A shot permutes its photons randomly and samples their output modes one at a time. After k photons,
the next one has mode i with weight |Σₗ A[i, l]·minor[l]|², where l runs over the columns of the
first k + 1 photons, and minor[l] is the permanent of the k sampled rows and those columns except l.
Both layouts read the same random numbers, so their shots differ only by rounding.
"""

from lightloom.backends.cpu.sampling.random import draw_uniform
from lightloom.backends.cpu.simd.kernel import subroutine
from lightloom.backends.cpu.simd.language import Complex, Pointer, Record
from lightloom.backends.cpu.slos.transitions import TransitionRecord
from lightloom.backends.cpu.threads import KernelJob

_DRAWS_PER_SHOT = 128  # The first half selects the modes, and the second half the permutation.
_MAX_QUANTILE = 1 - 2.0**-24  # A sum times this is less than the sum, also in float32.


class SubsetStep(Record):
    """One photon's step from a level of subsets of the columns to the next level."""

    minor_indices: Pointer[int]  # The index in the level of each minor.
    transition: TransitionRecord


class TileSamplerPlan(Record):
    """The layout with one shot in each lane. Offsets are into a worker's area."""

    steps: SubsetStep
    add_photon: int  # The address of that kernel.
    permutations_offset: int  # (photons, lanes) int64 columns of `ShotJob.columns`.
    scales_offset: int
    columns_offset: int  # (photons, modes)
    minors_offset: int
    cumulative_offset: int  # Real vectors: zero, then the cumulative weight after each mode.
    choices_offset: int  # Two real vectors: the quantiles and the sampled modes.
    row_offset: int
    level_offset: int
    next_level_offset: int


class TermSamplerPlan(Record):
    """The layout with one term of one shot's permanents in each lane.

    Offsets are into a worker's area. `minors` defines inner and outer rows.
    """

    roots: Pointer[float]  # (photons, photons, 2): exp(2πi·j / (t + 1)) at [t, j].

    # The state of the shot.
    sizes_offset: int  # The int64 values that `minors` names.
    permutation_offset: int
    row_modes_offset: int  # The mode of each distinct sampled row.
    row_repeats_offset: int
    rows_offset: int  # (distinct rows, photons) pairs of scalars.
    minors_offset: int
    amplitudes_offset: int
    cumulative_offset: int

    # The terms of the current step, which all threads read.
    outer_rows_offset: int
    lane_roots_offset: int
    inner_sums_offset: int
    inner_weights_offset: int
    fixed_row_offset: int
    chunk_sums_offset: int

    # The scratch memory of one thread.
    digits_offset: int
    partial_sums_offset: int
    prefix_products_offset: int
    minor_sums_offset: int


class ShotJob(KernelJob):
    """Shots that all have the same number of photons."""

    key: int
    photon_count: int
    mode_count: int
    column_count: int
    shots_per_matrix: int
    # (batch, column_count, column_stride): (real, imaginary) pairs, padded to whole vectors.
    columns: Pointer[float]
    column_stride: int
    # (batch, shots_per_matrix, column_count) photon counts, with the following two strides.
    input_counts: Pointer[int]
    batch_stride: int
    shot_stride: int
    output_counts: Pointer[int]  # (batch × shots_per_matrix, mode_count)
    # Both point to the same record. A kernel reads the one of its layout.
    tile_plan: TileSamplerPlan
    term_plan: TermSamplerPlan
    workspace: Pointer[Complex]  # The counters, then the workers' areas.
    area_size: int
    worker_count: int
    shot_indices: Pointer[int]  # The rows of `output_counts` to fill.
    shot_count: int
    # The range of photons to sample. A shot that all threads share takes several launches.
    first_photon: int
    end_photon: int


@subroutine
def initialize_shot(job: ShotJob, shot: int, permutation: Pointer[int], stride: int) -> None:
    """Clear the shot's counts, and write its photons' columns in a uniformly random order."""
    matrix = shot // job.shots_per_matrix
    shot_in_matrix = shot - matrix * job.shots_per_matrix
    input_counts = job.input_counts + (matrix * job.batch_stride + shot_in_matrix * job.shot_stride)
    first_draw = _DRAWS_PER_SHOT * shot + _DRAWS_PER_SHOT // 2
    photon = 0
    for column in range(job.column_count):
        for _ in range(input_counts[column]):
            # The inside-out Fisher-Yates shuffle.
            other = int(draw_uniform(job.key, first_draw + photon) * (photon + 1))
            permutation[photon * stride] = permutation[other * stride]
            permutation[other * stride] = matrix * job.column_count + column
            photon += 1
    output_counts = job.output_counts + shot * job.mode_count
    for mode in range(job.mode_count):
        output_counts[mode] = 0


@subroutine
def draw_quantile(job: ShotJob, shot: int, photon: int) -> float:
    """Return the fraction of the total weight that selects this photon's mode."""
    quantile: float = draw_uniform(job.key, _DRAWS_PER_SHOT * shot + photon)
    return quantile if quantile < _MAX_QUANTILE else _MAX_QUANTILE
