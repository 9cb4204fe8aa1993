"""Quantum probability image encoding (QPIE), and the base class that it shares with TNR."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lightloom._checks import check_choice
from lightloom.images._gates import QubitGate
from lightloom.images._pixels import (
    ImageBatch,
    build_batch,
    convert_like,
    convert_to_float_tensor,
    pad_to_powers_of_two,
    unflatten_counts,
)
from lightloom.images._representation import Representation
from lightloom.images._synthesis import synthesise_vector


@dataclass(frozen=True)
class AmplitudeRepresentation(Representation):
    """Encodes pixels as amplitudes, so the state does not depend on the overall brightness."""

    blank: Literal["error", "uniform"] = field(default="error", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("blank", self.blank, ("error", "uniform"))

    def norm(self, images: Any) -> Any:
        """Compute the Euclidean norm of each image, which `retrieve` needs beside the counts.

        Args:
            images: A batch of images, or one greyscale image (height, width).

        Returns:
            The norms after `size` and `fit`, on the scale of `retrieve`'s pixels.

        Example:
            >>> float(QPIE(white=4).norm(np.array([[3, 4]])))
            5.0
        """
        batch = build_batch("images", images, self.white, (2,))
        norms = _compute_norms(super()._encode_pixels(batch)).flatten() * (self.white or 1)
        return convert_like(norms[0] if batch.is_single else norms, images)

    @property
    def _max_ambiguous_peak(self) -> int:
        return 0  # The state is the same at any scale.

    def _encode_pixels(self, batch: ImageBatch) -> Tensor:
        pixels = super()._encode_pixels(batch)
        norms = _compute_norms(pixels)
        if not norms.all():
            if self.blank == "error":
                raise ValueError(
                    f"{batch.describe_image(int(norms.argmin()))} is blank, so it has no "
                    f"{type(self).__name__} state; remove it, or give it the uniform state with "
                    'blank="uniform"'
                )
            pixels = torch.where(norms == 0, 1, pixels)
            norms = _compute_norms(pixels)
        return pixels / norms

    def _estimate_images(
        self, counts: Tensor, shape: tuple[int, ...], norm: Any
    ) -> tuple[Tensor, Tensor]:
        amplitudes = unflatten_counts(counts, shape)[:, 0].sqrt()
        amplitude_norms = _compute_norms(amplitudes)
        if norm is None:
            images = amplitudes / amplitudes.amax((1, 2, 3), keepdim=True) * (self.white or 1)
        else:
            norms = convert_to_float_tensor("norm", norm)[0].to(amplitudes).reshape(-1, 1, 1, 1)
            if len(norms) not in (1, len(counts)) or not (norms.isfinite() & (norms >= 0)).all():
                raise ValueError(
                    "norm must be one finite number of at least 0, or one for each of the "
                    f"{len(counts):,} images, got {norms.flatten()}"
                )
            images = amplitudes / amplitude_norms * norms
        return images.nan_to_num(), (amplitude_norms == 0).expand_as(images)


@dataclass(frozen=True)
class QPIE(AmplitudeRepresentation):
    """Encode the pixels v as the amplitudes Σ vᵢ|i⟩ / ‖v‖.

    The overlap of two images is their cosine similarity. `Representation` has the methods.

    Args:
        white: The value of a white pixel. By default 255 for integers, and otherwise 1.
        size: A side or a (height, width) to resize images to first.
        fit: "keep", "resize" or "pad", for a side that is not a power of two.
        shots: The number of shots that estimate each kernel entry. By default, entries are exact.
        depolarising: The probability that the state is replaced by the maximally mixed one.
        seed: Seeds the shots of every call. By default they come from PyTorch's generator.
        blank: An all-black image has no state: "error" refuses it, and "uniform" gives it the
            state of a white image.

    Example:
        >>> images = np.array([[[1.0, 0.0]], [[1.0, 1.0]]])
        >>> QPIE().kernel(images).round(2).tolist()
        [[1.0, 0.5], [0.5, 1.0]]

    References:
        Yao et al., "Quantum Image Processing and Its Application to Edge Detection: Theory and
        Experiment" (2017).
    """

    def _compute_states(self, pixels: Tensor) -> Tensor:
        return pad_to_powers_of_two(pixels).flatten(1)

    def _compute_features(self, pixels: Tensor) -> Tensor:
        return pixels.flatten(1)

    def _build_gates(self, pixels: Tensor) -> list[QubitGate]:
        return synthesise_vector(self._compute_states(pixels)[0].double().numpy())


def _compute_norms(pixels: Tensor) -> Tensor:
    # In float64, because the squares of faint float32 pixels would underflow.
    norms: Tensor = torch.linalg.vector_norm(
        pixels, dim=(1, 2, 3), keepdim=True, dtype=torch.float64
    )
    return norms.to(pixels.dtype)
