"""A support vector machine, its classical kernels, and a classifier that is built on it."""

import warnings
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from lightloom._devices import CPU
from lightloom._errors import RunError
from lightloom.backends.memory import check_memory
from lightloom.challenge._training.method import Task
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.settings import UntrainedSettings
from lightloom.challenge._training.subsets import select_training_subset

KernelTransform = Literal["linear", "polynomial", "sigmoid"]

# Each row has class_count² decision values, so many classes need small chunks of rows.
_MAX_DECISION_VALUES = 1 << 24


class SVCSettings(UntrainedSettings):
    """The settings of a support vector classifier."""

    train_images: int = Field(default=600, ge=2)
    penalty: float = Field(default=10.0, gt=0)
    """The SVM's C."""


class SVMKernel(nn.Module):
    """A map from two sets of points to their similarity matrix.

    `fit` sets γ = 1 / (column_count · variance), as scikit-learn's `gamma="scale"` does.
    """

    gamma: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gamma", torch.ones(()))

    def fit(self, points: Tensor) -> None:
        total_variance = points.shape[1] * points.var(correction=0)
        self.gamma.copy_(total_variance.reciprocal().nan_to_num(posinf=1.0))


class DotProductKernel(SVMKernel):
    """The paper's classical kernels: ⟨x,y⟩, (γ⟨x,y⟩)³ and tanh(0.1⟨x,y⟩ + 1)."""

    def __init__(self, transform: KernelTransform) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        products = first @ second.T
        if self.transform == "polynomial":
            return (self.gamma * products) ** 3
        return (0.1 * products + 1).tanh() if self.transform == "sigmoid" else products


class GaussianKernel(SVMKernel):
    """exp(−γ‖x − y‖²)."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        squared_norms = first.square().sum(1, keepdim=True) + second.square().sum(1)
        squared_distances = squared_norms - 2 * first @ second.T
        return (-self.gamma * squared_distances).exp()


class SupportVectorMachine(nn.Module):
    """A one-versus-one SVM that maps points to the number of votes for each class.

    scikit-learn fits it. The solution is stored in buffers, so saving it needs no pickle.
    """

    vectors: Tensor
    vector_classes: Tensor
    coefficients: Tensor
    """[v, c]: the dual coefficient of vector v in the classifier of its own class against c."""
    intercepts: Tensor
    """[a, b], for classes a < b."""

    def __init__(self, kernel: SVMKernel, class_count: int, penalty: float) -> None:
        super().__init__()
        _check_svm_memory(class_count, point_count=class_count)
        self.kernel = kernel
        self.penalty = penalty
        self.register_buffer("vectors", torch.empty(0))
        self.register_buffer("vector_classes", torch.empty(0, dtype=torch.int64))
        self.register_buffer("coefficients", torch.empty(0))
        self.register_buffer("intercepts", torch.zeros(class_count, class_count))

    @property
    def class_count(self) -> int:
        return len(self.intercepts)

    @torch.no_grad()
    def fit(self, points: Tensor, labels: Tensor) -> None:
        from sklearn.svm import SVC

        _check_svm_memory(self.class_count, len(points))
        gram = self.kernel(points, points).numpy(force=True)
        with warnings.catch_warnings():
            # With few points in each class, scikit-learn suspects regression targets.
            warnings.filterwarnings("ignore", "The number of unique classes is greater")
            solver = SVC(C=self.penalty, kernel="precomputed").fit(gram, labels.numpy(force=True))
        classes = torch.as_tensor(solver.classes_).to(labels)
        support = torch.as_tensor(solver.support_).to(labels)
        # scikit-learn reverses the signs if there are exactly two classes.
        sign = -1 if len(classes) == 2 else 1
        duals = sign * torch.as_tensor(solver.dual_coef_).to(points)
        intercepts = sign * torch.as_tensor(solver.intercept_).to(points)

        self.vectors = points[support]
        self.vector_classes = labels[support]
        self.coefficients = points.new_zeros(len(support), self.class_count)
        for label in classes:
            in_class = self.vector_classes == label
            self.coefficients[in_class.nonzero(), classes[classes != label]] = duals.T[in_class]
        first, second = classes[torch.triu_indices(len(classes), len(classes), 1)]
        self.intercepts.zero_()[first, second] = intercepts

    def forward(self, points: Tensor) -> Tensor:
        votes, _ = self.compute_votes_and_margins(points)
        return votes

    def compute_votes_and_margins(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's votes, and the winner's least decision value against any class."""
        if not len(self.vectors):
            raise ValueError(
                "the support vector machine is not fitted: call prepare(images, labels) first"
            )
        vector_counts = self.vector_classes.bincount(minlength=self.class_count)
        is_fitted_pair = torch.outer(vector_counts > 0, vector_counts > 0).triu(1)
        class_sizes = vector_counts.tolist()
        # scikit-learn returns the support vectors sorted by class.
        class_coefficients = self.coefficients.split(class_sizes)
        chunk_size = max(_MAX_DECISION_VALUES // self.class_count**2, 1)
        vote_chunks = []
        margin_chunks = []
        for similarities in self.kernel(points, self.vectors).split(chunk_size):
            blocks = zip(similarities.split(class_sizes, dim=1), class_coefficients, strict=True)
            sums = torch.stack([block @ coefficients for block, coefficients in blocks], dim=1)
            # [row, a, b], for a < b: positive if class a wins against class b.
            decisions = sums + sums.mT + self.intercepts
            first_wins = decisions > 0
            votes_as_first = (first_wins & is_fitted_pair).sum(dim=2, dtype=points.dtype)
            votes_as_second = (~first_wins & is_fitted_pair).sum(dim=1, dtype=points.dtype)
            vote_chunks.append(votes_as_first + votes_as_second)
            winners = vote_chunks[-1].argmax(dim=1)
            margin_chunks.append(_compute_margins(decisions, winners, is_fitted_pair))
        return torch.cat(vote_chunks), torch.cat(margin_chunks)

    def count_parameters(self) -> int:
        """Count the non-zero coefficients and intercepts."""
        return int(self.coefficients.count_nonzero() + self.intercepts.count_nonzero())


def _compute_margins(decisions: Tensor, winners: Tensor, is_fitted_pair: Tensor) -> Tensor:
    """Return the least decision value of each row's winner, signed in the winner's favour."""
    rows = torch.arange(len(winners), device=winners.device)
    as_first = decisions[rows, winners].where(is_fitted_pair[winners], torch.inf)
    as_second = (-decisions[rows, :, winners]).where(is_fitted_pair.T[winners], torch.inf)
    return torch.minimum(as_first, as_second).amin(dim=1)


def _check_svm_memory(class_count: int, point_count: int) -> None:
    """Raise `MemoryError` if fitting the SVM would not fit in the host's memory."""
    # The Gram matrix, its temporaries and scikit-learn's float64 copy; then the dual coefficients,
    # which libsvm, scikit-learn and this module each hold.
    size = 20 * point_count**2 + 40 * point_count * class_count
    check_memory(
        size,
        CPU,
        f"a one-versus-one SVM of {class_count:,} classes on {point_count:,} images",
        "Use fewer classes, or a smaller train_images.",
    )


class SVMClassifier(Pipeline):
    """An SVM after frozen stages. Its class scores are vote counts."""

    def __init__(
        self, task: Task, frozen: Sequence[nn.Module], kernel: SVMKernel, settings: SVCSettings
    ) -> None:
        if settings.train_images < task.classes:
            raise RunError(
                f"train_images must be at least the {task.classes:,} classes, "
                f"got {settings.train_images}"
            )
        super().__init__(task, frozen, [])
        self.max_image_count = settings.train_images
        self.svm = SupportVectorMachine(kernel, task.classes, settings.penalty)

    def prepare(self, images: Tensor, labels: Tensor) -> None:
        indices = select_training_subset(labels, self.max_image_count)
        super().prepare(images[indices], labels[indices])
        points = self.features(images[indices])
        self.svm.kernel.fit(points)
        self.svm.fit(points, labels[indices])

    def classify(self, features: Tensor) -> Tensor:
        return self.svm.forward(features)

    def classify_with_confidence(self, features: Tensor) -> tuple[Tensor, Tensor]:
        # The winner's share of the votes is nearly always 1, so use its margin.
        votes, margins = self.svm.compute_votes_and_margins(features)
        return votes.argmax(dim=1), margins.sigmoid()

    def count_parameters(self) -> int:
        return self.svm.count_parameters()
