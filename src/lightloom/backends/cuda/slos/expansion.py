"""Launching SLOS or a polynomial expansion on a batch, one chunk of tiles at a time."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lightloom.backends.cuda.language import ceil_div, upload
from lightloom.backends.cuda.slos.photons import expand_backward, expand_forward, reduce_gradients
from lightloom.backends.cuda.slos.plan import (
    BACKWARD_TILES,
    FORWARD_TILES,
    NORMALISED_GAIN,
    CudaExpansionPlan,
    Launch,
    PassPlan,
)
from lightloom.backends.cuda.slos.transitions import CHILDREN, PARENTS, TransitionTables
from lightloom.backends.expansion import PolynomialExpansion
from lightloom.backends.measurement import SLOSMeasurement, get_success_floor

CHUNK_BYTES = 512 << 20  # Of the registers held together, unless one tile needs more.
_REDUCTION_BLOCK = 1024


class _UploadedPass(NamedTuple):
    launches: list[Launch]
    registers: Tensor
    steps: Tensor


class _PassTables:
    """Both passes for one lane count and an approximate tile count."""

    def __init__(
        self, plan: CudaExpansionPlan, lane_count: int, tile_count: int, device: torch.device
    ) -> None:
        self.lane_count = lane_count
        self._plan = plan
        self._tile_count = tile_count
        self._device = device
        self.forward = self._upload_pass(plan.plan_forward(lane_count, tile_count))

    @cached_property
    def backward(self) -> tuple[_UploadedPass, int, Tensor | None]:
        """The pass, the count of partial gradients, and their bounds unless each input has one."""
        backward, bounds = self._plan.plan_backward(self.lane_count, self._tile_count)
        needs_reduction = (bounds[1:] - bounds[:-1] != 1).any()
        uploaded_bounds = upload(bounds, self._device) if needs_reduction else None
        return self._upload_pass(backward), int(bounds[-1]), uploaded_bounds

    def _upload_pass(self, plan: PassPlan) -> _UploadedPass:
        registers = upload(plan.registers, self._device)
        return _UploadedPass(plan.launches, registers, upload(plan.steps, self._device))


class _Chunk(NamedTuple):
    tables: _PassTables
    workspace: Tensor
    inputs: Tensor


class ExpansionRunner:
    """Inputs and their gradients are shaped (tiles, `input_count`, 2, lanes)."""

    def __init__(
        self,
        measurement: SLOSMeasurement | PolynomialExpansion,
        input_count: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.plan = CudaExpansionPlan(measurement, input_count)
        self._measurement = measurement
        self._device = device
        self._dtype = dtype
        self._pass_tables: dict[tuple[int, int], _PassTables] = {}

    def estimate_bytes(self, batch_size: int, backward: bool) -> int:
        """Return the size of the workspace and the tables."""
        lane_count = self.plan.select_lane_count(batch_size)
        tile_count = min(ceil_div(batch_size, lane_count), self._get_max_tile_count(lane_count))
        sample_size = 2 * self.plan.intermediate_count
        if backward:
            sample_size += self.plan.outcome_count * (2 + self._measurement.normalised)
        workspace = tile_count * lane_count * sample_size * self._dtype.itemsize
        return workspace + self.plan.layout.byte_count

    def forward(self, inputs: Tensor, batch_size: int) -> Tensor:
        results = inputs.new_empty(batch_size, self._measurement.width)
        for chunk, rows in self._iterate_chunks(inputs, results, self.plan.intermediate_count):
            self._expand_forward(chunk, rows, backward=0)
        if self._measurement.normalised:
            self._normalise(results)
        return results

    def backward(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        state_count = self.plan.intermediate_count + self.plan.outcome_count
        gradients = []
        for chunk, rows in self._iterate_chunks(inputs, gradient, state_count):
            if self._measurement.normalised:
                gradients.append(self._backpropagate_normalised(chunk, rows))
            else:
                self._expand_forward(chunk, rows, backward=1)
                gradients.append(self._expand_backward(chunk))
        return torch.cat(gradients) if len(gradients) > 1 else gradients[0]

    def _backpropagate_normalised(self, chunk: _Chunk, gradient: Tensor) -> Tensor:
        results = torch.empty_like(gradient)
        self._expand_forward(chunk, results, backward=0)
        sums, is_empty = self._normalise(results)
        # The division by the sum is split in two, since one step could overflow.
        scales = sums.rsqrt_().masked_fill_(is_empty, 0)
        means = results.mul_(gradient).sum(1, keepdim=True)
        centred = torch.sub(gradient, means, out=results).mul_(scales)
        self._expand_forward(chunk, centred, backward=1, only_last=True)
        tile_count, _, _, lane_count = chunk.inputs.shape
        padded = torch.nn.functional.pad(scales[:, 0], (0, tile_count * lane_count - len(scales)))
        return self._expand_backward(chunk).mul_(padded.view(tile_count, 1, 1, lane_count))

    @cached_property
    def _constants(self) -> tuple[TransitionTables, Tensor]:
        """The transition tables, and the registers' gains."""
        as_state = isinstance(self._measurement, SLOSMeasurement) or self._measurement.as_state
        transitions = TransitionTables(self.plan.layout, as_state, self._device, self._dtype)
        # This copy also waits for the tables' kernels, so that any stream may use them afterwards.
        return transitions, upload(self.plan.gains, self._device, self._dtype)

    def _get_max_tile_count(self, lane_count: int) -> int:
        state_count = self.plan.intermediate_count + self.plan.outcome_count
        return max(1, CHUNK_BYTES // (state_count * 2 * lane_count * self._dtype.itemsize))

    def _normalise(self, results: Tensor) -> tuple[Tensor, Tensor]:
        """Apply `reference.normalise` in place. Return the row sums and which are at the floor."""
        min_success = getattr(self._measurement, "min_success", 0.0) * NORMALISED_GAIN**2
        sums = results.sum(1, keepdim=True)
        is_empty = sums <= get_success_floor(results.dtype, min_success)
        # An empty row is divided by infinity, which leaves only the uniform term.
        divisors = sums.masked_fill(is_empty, torch.inf)
        uniform = is_empty.to(results.dtype).mul_(1 / results.shape[1])
        torch.addcdiv(uniform, results, divisors, out=results)
        return sums, is_empty

    def _iterate_chunks(
        self, inputs: Tensor, rows: Tensor, state_count: int
    ) -> Iterator[tuple[_Chunk, Tensor]]:
        total_tiles, _, _, lane_count = inputs.shape
        chunk_count = ceil_div(total_tiles, self._get_max_tile_count(lane_count))
        tile_count = ceil_div(total_tiles, chunk_count)
        key = lane_count, 1 << (tile_count - 1).bit_length()
        if key not in self._pass_tables:
            self._pass_tables[key] = _PassTables(self.plan, *key, inputs.device)
        tables = self._pass_tables[key]
        workspace = inputs.new_empty(tile_count, state_count, 2, lane_count)
        if chunk_count == 1:
            yield _Chunk(tables, workspace, inputs), rows
            return
        for chunk_inputs, chunk_rows in zip(
            inputs.split(tile_count), rows.split(tile_count * lane_count), strict=True
        ):
            yield _Chunk(tables, workspace, chunk_inputs), chunk_rows

    def _expand_forward(
        self, chunk: _Chunk, rows: Tensor, backward: int, only_last: bool = False
    ) -> None:
        tables, workspace, inputs = chunk
        launches, registers, steps = tables.forward
        transitions, gains = self._constants
        tile = FORWARD_TILES[tables.lane_count]
        for launch in launches[-1:] if only_last else launches:
            for window in transitions.iterate_windows(launch.level, PARENTS):
                expand_forward(
                    inputs.shape[0] * launch.parallel_register_count * launch.part_count,
                    workspace,
                    inputs,
                    rows,
                    window.table,
                    window.norms,
                    registers,
                    steps,
                    gains,
                    window.start,
                    window.stop,
                    *launch[:4],
                    workspace.shape[1],
                    inputs.shape[1],
                    self.plan.last_register,
                    rows.shape[0],
                    backward,
                    self._measurement.amplitudes,
                    LANES=tables.lane_count,
                    BLOCK=tile.block_size,
                    num_warps=tile.warp_count,
                )

    def _expand_backward(self, chunk: _Chunk) -> Tensor:
        tables, workspace, inputs = chunk
        (launches, registers, steps), partial_count, bounds = tables.backward
        transitions, gains = self._constants
        tile_count, input_count, _, lane_count = inputs.shape
        tile = BACKWARD_TILES[lane_count]
        partial_gradients = inputs.new_empty(tile_count, partial_count, 2, lane_count)
        for launch in launches:
            for window in transitions.iterate_windows(launch.level, CHILDREN):
                expand_backward(
                    tile_count * launch.parallel_register_count * launch.part_count,
                    workspace,
                    inputs,
                    partial_gradients,
                    window.table,
                    registers,
                    steps,
                    gains,
                    window.start,
                    window.stop,
                    *launch[:4],
                    workspace.shape[1],
                    input_count,
                    partial_count,
                    LANES=lane_count,
                    BLOCK=tile.block_size,
                    num_warps=tile.warp_count,
                )
        if bounds is None:
            return partial_gradients
        totals = torch.empty_like(inputs)
        reduce_gradients(
            tile_count * input_count,
            totals,
            partial_gradients,
            bounds,
            input_count,
            LANES=lane_count,
            BLOCK=_REDUCTION_BLOCK // lane_count,
        )
        return totals
