"""The base class of the image representations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightloom._checks import check_choice, check_finite, check_integer, check_integers, check_range
from lightloom._limits import MAX_SHOTS
from lightloom.backends.memory import check_memory
from lightloom.images._counts import parse_counts, sample_counts
from lightloom.images._gates import QubitGate, build_qiskit_circuit, count_elementary_gates
from lightloom.images._matrices import compute_inner_products, compute_renyi_entropy
from lightloom.images._pixels import (
    ImageBatch,
    build_batch,
    check_range_is_unambiguous,
    convert_like,
    count_index_bits,
    has_channels_last,
    move_channels_first,
    pad_to_powers_of_two,
    resize_images,
    round_up_to_powers_of_two,
)
from lightloom.nn.gram import nearest_psd, sample_kernel_matrix

Fit = Literal["keep", "resize", "pad"]

_MAX_SEED = 2**63 - 1
# Peak memory, as a multiple of the size of the exact states or matrix.
_SAMPLED_STATE_MEMORY_FACTOR = 5
_SAMPLED_KERNEL_MEMORY_FACTOR = 8


class Retrieved(NamedTuple):
    """Images estimated from measurement counts.

    Args:
        image: Pixels from 0 to `white`, or to 1 if `white` is None.
        unseen: True at the pixels that no shot measured, which are 0 in `image`.

    Example:
        >>> image, unseen = NEQR(bits=1).retrieve({"10": 5}, (1, 2))
        >>> image.tolist(), unseen.tolist()
        ([[1.0, 0.0]], [[False, True]])
    """

    image: Any
    unseen: Any


@dataclass(frozen=True, kw_only=True)
class Representation(ABC):
    """The base class of `QPIE`, `FRQI`, `NEQR` and `TNR`: an encoding of images in qubits.

    Images are arrays or tensors shaped (count, height, width), with or without an axis of 3
    channels before the height or after the width. Arrays give arrays, and tensors give tensors.

    Args:
        white: The value of a white pixel. By default 255 for integers, and 1 for floats and
            booleans.
        size: A side or a (height, width) to resize images to first, by averaging over areas.
        fit: How to handle a side that is not a power of two. "keep" gives the spare positions no
            amplitude, "resize" enlarges the image, and "pad" pads it with black.
        shots: The number of shots that estimate each kernel entry. By default, entries are exact.
        depolarising: The probability that the state is replaced by the maximally mixed one, in
            kernels and samples.
        seed: Seeds the shots of every call. By default they come from PyTorch's generator.

    Example:
        >>> representations = [QPIE(), FRQI(), NEQR(), TNR()]
        >>> [representation.qubits((16, 16)) for representation in representations]
        [8, 9, 16, 8]

    References:
        "Analysis of Quantum Image Representations for Supervised Classification".
    """

    white: float | None = None
    size: int | tuple[int, int] | None = None
    fit: Fit = "keep"
    shots: int | None = None
    depolarising: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.white is not None and check_finite("white", self.white) <= 0:
            raise ValueError(f"white must be positive, got {self.white}")
        if self.size is not None:
            sides = self.size if isinstance(self.size, Sequence) else (self.size, self.size)
            if len(sides) != 2:
                raise ValueError(f"size must be a side, or a height and a width, got {self.size!r}")
            size = tuple(check_integer("size", side, 1) for side in sides)
            object.__setattr__(self, "size", size)
        check_choice("fit", self.fit, get_args(Fit))
        check_range("depolarising", self.depolarising, 0, 1)
        if self.shots is not None:
            object.__setattr__(self, "shots", check_integer("shots", self.shots, 1, MAX_SHOTS))
        if self.seed is not None:
            object.__setattr__(self, "seed", check_integer("seed", self.seed, 0, _MAX_SEED))

    def qubits(self, shape: Sequence[int]) -> int:
        """Count the qubits that encode one image.

        Args:
            shape: The shape of the image before resizing, with or without channels.

        Returns:
            The number of colour, channel and position qubits.
        """
        return self._count_qubits(self._get_resized_shape(_normalise_shape(shape)))

    def state(self, images: Any) -> Any:
        """Compute the state vectors of images.

        Args:
            images: A batch of images, or one greyscale image (height, width).

        Returns:
            Real unit vectors, indexed by colour, channel, row and column from the most significant
            bit. `TNR` orders the position bits by quadrant.

        Raises:
            ValueError: If a pixel is outside the range from 0 to `white`.
            MemoryError: If the states exceed available memory.

        Shape:
            (count, height, width) to (count, 2**qubits); (height, width) to (2**qubits,).

        Example:
            >>> QPIE().state(np.array([[3, 0], [0, 4]])).round(2).tolist()
            [0.6, 0.0, 0.0, 0.8]
        """
        (batch,) = self._prepare_batches((2,), images=images)
        self._check_state_memory(batch.pixels, 1)
        states = self._compute_states(batch.pixels)
        return convert_like(states[0] if batch.is_single else states, images)

    def overlaps(self, X: Any, Y: Any = None) -> Any:
        """Compute the exact inner products between the states of two batches of images.

        Args:
            X: A batch of images.
            Y: A batch of images of the same shape. By default, `X` again.

        Returns:
            The overlaps, shaped (len(X), len(Y)). They ignore `depolarising` and `shots`.

        Example:
            >>> NEQR().overlaps(np.array([[[0, 9]], [[0, 200]]])).tolist()
            [[1.0, 0.5], [0.5, 1.0]]
        """
        x, y = self._prepare_pair(X, Y)
        return convert_like(self._build_overlap_matrix(x, y, squared=False), X, Y)

    def kernel(self, X: Any, Y: Any = None) -> Any:
        """Compute the squared overlaps, under `depolarising` and `shots`.

        Args:
            X: A batch of images.
            Y: A batch of images of the same shape. Without it, the result is the Gram matrix of
                `X`, which is symmetric and positive semidefinite under `shots` too.

        Returns:
            The kernel matrix, shaped (len(X), len(Y)).

        Raises:
            ValueError: If a pixel is outside the range from 0 to `white`, or the shapes differ.
            MemoryError: If the matrix exceeds available memory.

        Example:
            >>> NEQR().kernel(np.array([[[0, 9]], [[0, 200]]])).tolist()
            [[1.0, 0.25], [0.25, 1.0]]
        """
        x, y = self._prepare_pair(X, Y)
        matrix = self._build_overlap_matrix(x, y, squared=True)
        if self.depolarising:
            mixed_fidelity = 1 / 2 ** self._count_qubits(x.shape[1:])
            matrix = matrix.mul_(1 - self.depolarising).add_(self.depolarising * mixed_fidelity)
        if self.shots is not None and matrix.numel():
            is_gram = y is None
            generator = self._create_generator()
            matrix = sample_kernel_matrix(matrix, self.shots, generator, symmetric=is_gram)
            matrix = nearest_psd(matrix) if is_gram else matrix
        return convert_like(matrix, X, Y)

    def entropy(self, images: Any, order: float = 1) -> float:
        """Compute the Rényi entropy of the uniform mixture of the images' states.

        Args:
            images: A batch of at least one image.
            order: From 0 to `math.inf`. Order 1 is the von Neumann entropy.

        Returns:
            The entropy in bits. It ignores `depolarising` and `shots`.

        Example:
            >>> QPIE().entropy(np.array([[[1.0, 0.0]], [[0.0, 1.0]]]))
            1.0
        """
        return self._compute_entropy(images, order, squared=False)

    def kernel_entropy(self, images: Any, order: float = 1) -> float:
        """Compute the Rényi entropy of the exact kernel's spectrum: of two copies of each state.

        Args:
            images: A batch of at least one image.
            order: From 0 to `math.inf`. Order 1 is the von Neumann entropy.

        Returns:
            The entropy in bits.
        """
        return self._compute_entropy(images, order, squared=True)

    def circuit(self, image: Any) -> Any:
        """Build the circuit of H, Ry and CNOT gates that prepares the state of one image.

        Args:
            image: One image, with or without channels.

        Returns:
            A `qiskit.QuantumCircuit`, whose state vector is `state(image)`.

        Raises:
            ImportError: If Qiskit is not installed.
            ValueError: If the circuit would have more than 5,000,000 gates.

        References:
            Möttönen et al., "Transformation of quantum states using uniformly controlled
            rotations" (2005).
        """
        pixels = self._prepare_single_image(image)
        qubit_count = self._count_qubits(pixels.shape[1:])
        return build_qiskit_circuit(self._build_gates(pixels), qubit_count, type(self).__name__)

    def gate_counts(self, image: Any) -> dict[str, int]:
        """Count the gates of `circuit(image)`, without Qiskit.

        Args:
            image: One image, with or without channels.

        Returns:
            The number of "h", "ry" and "cx" gates.

        Example:
            >>> FRQI().gate_counts(np.ones((4, 4)))
            {'h': 4, 'ry': 16, 'cx': 16}
        """
        return count_elementary_gates(self._build_gates(self._prepare_single_image(image)))

    def sample(self, images: Any, shots: int) -> Any:
        """Measure all qubits of each image's state, under `depolarising`.

        Args:
            images: A batch of images, or one greyscale image (height, width).
            shots: The number of measurements of each image.

        Returns:
            The integer count of each outcome, shaped like `state(images)`.

        Example:
            >>> QPIE().sample(np.array([[0.0, 1.0]]), 10).tolist()
            [0, 10]
        """
        shots = check_integer("shots", shots, 1, MAX_SHOTS)
        (batch,) = self._prepare_batches((2,), images=images)
        self._check_state_memory(batch.pixels, _SAMPLED_STATE_MEMORY_FACTOR)
        states = self._compute_states(batch.pixels)
        counts = sample_counts(states, shots, self.depolarising, self._create_generator())
        return convert_like(counts[0] if batch.is_single else counts, images)

    def retrieve(self, counts: Any, shape: Sequence[int], *, norm: Any = None) -> Retrieved:
        """Estimate images from measurement counts. This undoes `fit`, but not `size`.

        Args:
            counts: The result of `sample`, or Qiskit's dictionary of counts for one image.
            shape: The shape of one image as it was encoded.
            norm: For `QPIE` and `TNR`, whose states lack the brightness: the result of their
                method `norm`. By default, the brightest pixel of each image becomes white.

        Returns:
            The images, with their channels placed as in `shape`, and the mask of unseen pixels.

        Raises:
            ValueError: If `counts` is negative or does not match `shape`.

        Example:
            >>> neqr = NEQR(white=255, seed=0)
            >>> counts = neqr.sample(np.array([[7, 200]]), 100)
            >>> neqr.retrieve(counts, (1, 2)).image.tolist()
            [[7.0, 200.0]]
        """
        channel_count, height, width = self._get_resized_shape(_normalise_shape(shape))
        values = parse_counts(counts, self.qubits(shape))
        encoded_size = [height, width]
        if self.fit != "keep":
            encoded_size = round_up_to_powers_of_two(encoded_size)
        encoded_shape = (channel_count, *encoded_size)
        results = []
        for result in self._estimate_images(torch.atleast_2d(values), encoded_shape, norm):
            if self.fit == "resize":
                result = resize_images(result.to(values), (height, width))
            result = _restore_channels(result[..., :height, :width], shape)
            results.append(result[0] if values.ndim == 1 else result)
        image, unseen = results
        return Retrieved(convert_like(image, counts), convert_like(unseen > 0, counts))

    # Subclasses define the encoding through the methods from here to `_encode_pixels`. `pixels` is
    # always the result of `_encode_pixels`, shaped (count, channels, height, width).

    @property
    def _colour_qubit_count(self) -> int:
        return 0

    @property
    def _max_ambiguous_peak(self) -> int:
        """The largest peak of integer images that could be meant as white."""
        return 1

    @abstractmethod
    def _compute_states(self, pixels: Tensor) -> Tensor:
        """Return the state vectors, shaped (count, 2**qubits)."""

    @abstractmethod
    def _build_gates(self, pixels: Tensor) -> list[QubitGate]:
        """Return the preparation circuit for a batch of one image."""

    @abstractmethod
    def _estimate_images(
        self, counts: Tensor, shape: tuple[int, ...], norm: Any
    ) -> tuple[Tensor, Tensor]:
        """Return the images (count, *shape) and the mask of their unseen pixels."""

    def _compute_features(self, pixels: Tensor) -> Tensor:
        """Return the shortest available vectors that have the inner products of the states."""
        return self._compute_states(pixels)

    def _compute_overlaps(self, x: Tensor, y: Tensor | None, squared: bool) -> Tensor:
        y_features = None if y is None else self._compute_features(y)
        return compute_inner_products(self._compute_features(x), y_features, squared)

    def _encode_pixels(self, batch: ImageBatch) -> Tensor:
        """Return the values that the states encode, after `size` and `fit`."""
        pixels = resize_images(batch.pixels, self._get_resized_shape(batch.pixels.shape[1:])[1:])
        if self.fit == "resize":
            return resize_images(pixels, round_up_to_powers_of_two(pixels.shape[2:]))
        return pad_to_powers_of_two(pixels, 2) if self.fit == "pad" else pixels

    def _get_resized_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Apply `size` to a shape (channels, height, width)."""
        return (shape[0], *self.size) if isinstance(self.size, tuple) else tuple(shape)

    def _count_qubits(self, shape: Sequence[int]) -> int:
        return self._colour_qubit_count + sum(count_index_bits(shape))

    def _create_generator(self) -> torch.Generator | None:
        return None if self.seed is None else torch.Generator().manual_seed(self.seed)

    def _prepare_batches(self, single_ndims: tuple[int, ...], **arguments: Any) -> list[ImageBatch]:
        """Validate and encode one argument, or the two arguments `X` and `Y` together."""
        batches = [
            build_batch(name, images, self.white, single_ndims)
            for name, images in arguments.items()
        ]
        if self.white is None:
            check_range_is_unambiguous(batches, self._max_ambiguous_peak)
        shapes = [self._get_resized_shape(batch.pixels.shape[1:]) for batch in batches]
        if shapes[0] != shapes[-1]:
            raise ValueError(
                "X and Y must have the same channels, height and width, "
                f"got {shapes[0]} and {shapes[-1]}"
            )
        return [replace(batch, pixels=self._encode_pixels(batch)) for batch in batches]

    def _prepare_pair(self, X: Any, Y: Any) -> tuple[Tensor, Tensor | None]:
        """Return the pixels of both batches on one device, with None for those of a Gram matrix."""
        if Y is None or Y is X:
            return self._prepare_batches((), X=X)[0].pixels, None
        x, y = (batch.pixels for batch in self._prepare_batches((), X=X, Y=Y))
        device = x.device if isinstance(X, Tensor) else y.device
        dtype = torch.promote_types(x.dtype, y.dtype)
        return x.to(device, dtype), y.to(device, dtype)

    def _prepare_single_image(self, image: Any) -> Tensor:
        (batch,) = self._prepare_batches((2, 3), image=image)
        if len(batch.pixels) != 1:
            raise ValueError(f"image must be one image, got {len(batch.pixels)}")
        return batch.pixels.detach().cpu()

    def _check_state_memory(self, pixels: Tensor, memory_factor: int) -> None:
        qubit_count = self._count_qubits(pixels.shape[1:])
        byte_count = (memory_factor * len(pixels) * pixels.itemsize) << qubit_count
        description = f"{len(pixels):,} states of {qubit_count} qubits"
        advice = "Pass fewer or smaller images. Kernels need no states."
        check_memory(byte_count, pixels.device, description, advice)

    def _build_overlap_matrix(self, x: Tensor, y: Tensor | None, squared: bool) -> Tensor:
        row_count = len(x)
        column_count = len(x if y is None else y)
        if not row_count or not column_count:
            return x.new_empty(row_count, column_count)
        memory_factor = 1 if self.shots is None else _SAMPLED_KERNEL_MEMORY_FACTOR
        byte_count = memory_factor * row_count * column_count * x.itemsize
        description = f"A matrix of {row_count:,} by {column_count:,} images"
        check_memory(byte_count, x.device, description, "Pass fewer images at a time.")
        matrix = self._compute_overlaps(x, y, squared)
        return matrix.fill_diagonal_(1) if y is None else matrix

    def _compute_entropy(self, images: Any, order: float, squared: bool) -> float:
        if order != math.inf:
            check_range("order", order, 0, math.inf)
        pixels = self._prepare_batches((), images=images)[0].pixels.detach().double()
        if not len(pixels):
            raise ValueError("images must hold at least one image, got 0")
        if squared or len(pixels) <= 1 << self._count_qubits(pixels.shape[1:]):
            matrix = self._build_overlap_matrix(pixels, None, squared)
        else:
            # The density matrix has the spectrum of the overlaps, and is smaller for many images.
            matrix = compute_inner_products(self._compute_features(pixels).T, None, squared=False)
        return compute_renyi_entropy(matrix, order)


def _normalise_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of one image as (channels, height, width)."""
    placeholder = torch.empty(1, *check_integers("shape", shape), device="meta")
    return tuple(move_channels_first("one image", placeholder, is_single=True).shape[1:])


def _restore_channels(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Move the channel axis of (count, channels, height, width) to where `shape` has it."""
    if len(shape) == 2:
        return images[:, 0]
    return images.movedim(1, -1) if has_channels_last(shape) else images
