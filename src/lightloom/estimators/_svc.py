"""A support vector machine on a photonic kernel, an image kernel, or any other."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.svm import SVC

from lightloom._devices import CPU, DeviceLike
from lightloom.backends.memory import check_memory
from lightloom.estimators._base import FloatArray, SeededEstimator, check_positive
from lightloom.estimators._kernels import Kernel, build_photonic_kernel, resolve_image_shape
from lightloom.estimators._layers import CHUNK_SIZE, resolve_circuit_and_state
from lightloom.estimators._phases import Phases
from lightloom.fock.noise import Noise
from lightloom.images import Representation
from lightloom.nn.fidelity import FidelityKernel
from lightloom.nn.gram import nearest_psd
from lightloom.optics.circuit import Circuit

_MIN_DEFAULT_MODE_COUNT = 16
_MAX_DEFAULT_MODE_COUNT = 64
# The peak memory of `nearest_psd`, as a multiple of the size of the matrix.
_PSD_MEMORY_FACTOR = 6


class QuantumSVC(ClassifierMixin, SeededEstimator):  # type: ignore[misc]
    """scikit-learn's `SVC` on a quantum kernel.

    The default kernel is the fidelity between two-photon states that encode the rows as phases.

    Args:
        kernel: A `FidelityKernel`, an image representation such as `QPIE()`, or a function from
            two sets of rows to a matrix. Each of these takes the columns unscaled.
        C: The inverse regularisation strength, as in `SVC`.
        circuit: The circuit of the default kernel. By default a Fourier interferometer and one
            phase on each mode, on 16 to 64 modes or on as many as `state` has.
        state: The photon count of each input mode of the default kernel. By default, one photon
            in each of modes 0 and 2.
        bandwidth: The root mean square of the default kernel's phases, in radians. With None, the
            columns of `X` are the phases.
        noise: The imperfections of a photonic kernel. By default, none.
        shots: The number of shots that estimate each entry of a photonic or image kernel.
        image_shape: The shape that each row takes for `kernel`. For an image representation, a
            square by default.
        class_weight: The factor on `C` for each class, or "balanced", as in `SVC`.
        random_state: Seeds the weights, the projection and the shots, as in scikit-learn.
        device: The PyTorch device of any kernel but a plain function. `SVC` runs on the CPU.

    Attributes:
        classes_: The sorted class labels.
        svc_: The fitted `SVC(kernel="precomputed")`.

    Example:
        >>> X = [[0.0], [0.1], [0.9], [1.0]]
        >>> svc = QuantumSVC(random_state=0).fit(X, ["low", "low", "high", "high"])
        >>> svc.predict([[0.05], [0.95]]).tolist()
        ['low', 'high']

    References:
        Havlíček et al., "Supervised learning with quantum-enhanced feature spaces" (2019).
    """

    _dtype = "numeric"  # Integer pixels stay integers, for which white is 255.

    def __init__(
        self,
        kernel: Any = None,
        *,
        C: float = 1.0,
        circuit: Circuit | None = None,
        state: Sequence[int] | None = None,
        bandwidth: float | None = 0.7,
        noise: Noise | None = None,
        shots: int | None = None,
        image_shape: Sequence[int] | None = None,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = None,
        device: DeviceLike = "cpu",
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.circuit = circuit
        self.state = state
        self.bandwidth = bandwidth
        self.noise = noise
        self.shots = shots
        self.image_shape = image_shape
        self.class_weight = class_weight
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Compute the Gram matrix, and fit the support vector machine to it.

        Args:
            X: Finite numbers, shaped (rows, columns), with at least two rows.
            y: The class of each row, with at least two classes.

        Returns:
            The fitted classifier.

        Raises:
            ValueError: If `X`, `y` or a parameter is invalid, or does not apply to `kernel`.
            MemoryError: If the Gram matrix exceeds available memory.
        """
        X, y = self._start_classifier_fit(X, y)
        self.svc_ = SVC(
            C=check_positive("C", self.C),
            kernel="precomputed",
            class_weight=self.class_weight,
            random_state=0,
        )
        with self._fork_rng():
            self._kernel = self._build_kernel(X).to(self._fitted_on)
            memory_factor = _PSD_MEMORY_FACTOR if self._kernel.needs_repair else 1
            byte_count = memory_factor * torch.float64.itemsize * len(X) ** 2
            advice = "Use fewer rows, or PhotonicFeatures and a linear model."
            check_memory(byte_count, CPU, f"The Gram matrix of {len(X):,} rows", advice)
            points = self._kernel.convert_rows(X)
            gram = self._kernel(points, points)
        self.svc_.fit((nearest_psd(gram) if self._kernel.needs_repair else gram).numpy(), y)
        self._vectors = points[self.svc_.support_]
        self._is_fitted = True
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class of each row.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            Labels from `classes_`, shaped (rows,).
        """
        return self._apply_in_chunks(SVC.predict, X)

    def decision_function(self, X: Any) -> FloatArray:
        """Compute the one-vs-rest decision values of `SVC`.

        Args:
            X: Finite numbers, with the columns of the training data.

        Returns:
            Values shaped (rows, classes). For two classes they are shaped (rows,), and positive
            for the second class.
        """
        return self._apply_in_chunks(SVC.decision_function, X)

    def _apply_in_chunks(
        self, method: Callable[[Any, FloatArray], NDArray[Any]], X: Any
    ) -> NDArray[Any]:
        """Apply a method of `SVC` to the kernel matrix of `X`, in chunks of rows."""
        X = self._validate_rows(X)
        train_count = self.svc_.shape_fit_[0]
        rows_per_chunk = max(4 * CHUNK_SIZE // train_count, 1)
        results = []
        with self._fork_rng(X):
            for start in range(0, len(X), rows_per_chunk):
                points = self._kernel.convert_rows(X[start : start + rows_per_chunk])
                # `SVC` expects a column for each training row, but reads only the support vectors'.
                matrix = np.zeros((len(points), train_count))
                try:
                    matrix[:, self.svc_.support_] = self._kernel(points, self._vectors).numpy()
                except ValueError as error:
                    if start:
                        error.add_note(f"The kernel counts from row {start} of X.")
                    raise
                results.append(method(self.svc_, matrix))
        return np.concatenate(results)

    def _build_kernel(self, X: FloatArray) -> Kernel:
        kernel = self.kernel
        column_count = X.shape[1]
        if kernel is None:
            self._check_unset("the default kernel", "image_shape")
            return self._build_default_kernel(X)
        if isinstance(kernel, FidelityKernel):
            self._check_unset("a FidelityKernel", "circuit", "state", "image_shape")
            if kernel.in_features != column_count:
                raise ValueError(
                    f"kernel takes {kernel.in_features} features, but X has {column_count}: "
                    "QuantumSVC(circuit=..., state=...) takes any number"
                )
            return build_photonic_kernel(kernel, len(X), None, self.noise, self.shots)
        if isinstance(kernel, Representation):
            self._check_unset("an image kernel", "circuit", "state", "noise")
            shots = kernel.shots if self.shots is None else self.shots
            function = replace(kernel, shots=shots, seed=None).kernel
            image_shape = resolve_image_shape(self.image_shape, column_count)
            return Kernel(function, shape=image_shape, takes_tensors=True)
        if isinstance(kernel, type) or not callable(kernel):
            raise TypeError(
                "kernel must be a FidelityKernel, an image representation such as QPIE(), or a "
                f"function, got {kernel!r}"
            )
        self._check_unset("a function as kernel", "circuit", "state", "noise", "shots")
        function = deepcopy(kernel).double() if isinstance(kernel, torch.nn.Module) else kernel
        if self.image_shape is None:
            return Kernel(function)
        return Kernel(function, shape=resolve_image_shape(self.image_shape, column_count))

    def _build_default_kernel(self, X: FloatArray) -> Kernel:
        # One more mode than columns, because only the differences between phases have an effect.
        mode_count = min(max(X.shape[1] + 1, _MIN_DEFAULT_MODE_COUNT), _MAX_DEFAULT_MODE_COUNT)
        circuit, state = resolve_circuit_and_state(self.circuit, self.state, mode_count)
        kernel = FidelityKernel(circuit, state, dtype=torch.float64)
        phases = Phases.from_table(
            X, kernel.in_features, self.bandwidth, self._seed, keep_columns=self.circuit is not None
        )
        return build_photonic_kernel(kernel, len(X), phases, self.noise, self.shots)

    def _check_unset(self, kernel_description: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to {kernel_description}: leave it as None")
