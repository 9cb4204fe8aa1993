"""A comparison of the image representations and classical kernels on any data set."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics.pairwise import cosine_similarity, linear_kernel, polynomial_kernel, rbf_kernel

from lightloom._checks import check_integer
from lightloom._devices import DeviceLike, find_device
from lightloom.data import DataError, Dataset, LabelledImages, find_training_copies
from lightloom.images import FRQI, NEQR, QPIE, TNR, Representation, Retrieved
from lightloom.images._gates import Float64Array
from lightloom.images._qpie import AmplitudeRepresentation
from lightloom.images._tasks import FOLD_COUNT as FOLD_COUNT
from lightloom.images._tasks import BinaryTask, TaskScores, find_scorable_classes, sample_task

BONDS = (1, 2, 3, 4, 6, 8, 12, 16)
SHOTS = (100, 1_000, 10_000, 100_000)
MAX_SIDE = 64
_PROFILE_IMAGE_COUNT = 100

# The fields of `Findings`, and of the classes inside it, are the keys of `result.json`.


@dataclass(frozen=True)
class Accuracy:
    """The accuracy of one kernel on each pair of classes, with its mean and standard error."""

    pairs: tuple[float, ...]
    mean: float
    standard_error: float | None

    @classmethod
    def from_pairs(cls, pairs: Sequence[float]) -> "Accuracy":
        error = float(np.std(pairs, ddof=1)) / math.sqrt(len(pairs)) if len(pairs) > 1 else None
        return cls(tuple(pairs), float(np.mean(pairs)), error)


@dataclass(frozen=True)
class Scores:
    """The accuracies of one kernel: `fixed` at C = 1, and `tuned` at the cross-validated C."""

    fixed: Accuracy
    tuned: Accuracy
    penalties: tuple[float, ...]
    """The cross-validated C for each pair."""
    pooled_fixed: float | None
    """For the first class against all others, or None if there are only two classes."""
    pooled_tuned: float | None


@dataclass(frozen=True)
class Profile:
    """The statistics of one representation on up to 100 training images of the first pair."""

    qubits: int
    gates: dict[str, int]
    """The gate counts for the example image."""
    entropy: float
    entropy_2: float
    kernel_entropy: float
    typical_entries: tuple[float, float]
    """The 10th and 90th percentiles of the off-diagonal kernel entries."""
    retrieval_errors: dict[int, float]
    """The root mean square error of the example image by number of shots, with white as 1."""


@dataclass(frozen=True)
class Pair:
    """Two classes, and the numbers of images that were sampled from them."""

    classes: tuple[str, str]
    train_images: int
    test_images: int


@dataclass(frozen=True)
class Findings:
    """The numerical results of a study."""

    seed: int
    side: int
    bond: int
    pairs: tuple[Pair, ...]
    blank_images: int
    """The number of blank images in the pairs. QPIE and TNR give them the uniform state."""
    kernels: dict[str, Scores]
    bonds: dict[int, Accuracy]
    """The accuracy of TNR at C = 1, by bond dimension."""
    representations: dict[str, Profile]
    training_copies: int = 0
    """The number of the data set's test images that were excluded as copies of training images."""


@dataclass(frozen=True, eq=False)
class Study:
    """The findings, and the arrays that the report plots, by the name of the representation."""

    findings: Findings
    grams: dict[str, Float64Array]
    """Gram matrices, in which the first half of the images is of the first class."""
    example: NDArray[np.uint8]
    retrieved: dict[str, list[Retrieved]]
    """The example image as retrieved from each number of `SHOTS`."""


def run_study(
    dataset: Dataset,
    *,
    side: int = 16,
    bond: int = 6,
    pairs: int = 9,
    seed: int = 0,
    device: DeviceLike = "cpu",
    on_step: Callable[[str], None] = lambda _: None,
) -> Study:
    """Score support vector machines with four quantum and four classical kernels.

    The first class is scored against each of the following ones, and against all others pooled.

    Args:
        dataset: The images. Each task samples up to 1,000 training and 100 test images. Test
            images that are copies of training images are excluded.
        side: The height and width that images are resized to, at most 64.
        bond: The bond dimension of `TNR`.
        pairs: The maximum number of class pairs.
        seed: Seeds the sampled images and the shots.
        device: The PyTorch device of the quantum kernels. Everything else runs on the CPU.
        on_step: Called with a description before each step.

    Returns:
        The `findings` (accuracies, entropies, gate counts and retrieval errors), and the Gram
        matrices and retrieved images that the report plots.

    Raises:
        DataError: If fewer than two classes have both training and test images.

    Example:
        >>> from lightloom.data import Dataset, LabelledImages
        >>> labels = np.arange(12) % 2
        >>> images = np.random.default_rng(0).random((12, 2, 2), dtype=np.float32) / 4
        >>> images[np.arange(12), :, labels] += 0.7
        >>> train = LabelledImages(images[:8], labels[:8])
        >>> test = LabelledImages(images[8:], labels[8:])
        >>> study = run_study(Dataset("stripes", train, test, ("left", "right")), side=2)
        >>> study.findings.kernels["QPIE"].tuned.mean
        1.0

    References:
        "Analysis of Quantum Image Representations for Supervised Classification".
    """
    device = find_device(device)
    side = check_integer("side", side, 1, MAX_SIDE)
    bond = check_integer("bond", bond, 1)
    pairs = check_integer("pairs", pairs, 1)
    seed = check_integer("seed", seed)
    # With fit="keep", TNR encodes the same pixels as the others at any side.
    tnr = TNR(bond, white=255, blank="uniform", fit="keep")
    representations = {
        "TNR": tnr,
        "FRQI": FRQI(white=255),
        "NEQR": NEQR(white=255),
        "QPIE": QPIE(white=255, blank="uniform"),
    }
    dataset, copy_count = _drop_training_copies(dataset)
    names = dataset.class_names
    positive, *negatives = find_scorable_classes(dataset)

    tasks = []
    class_pairs = []
    pair_scores = []
    bond_accuracies: dict[int, list[float]] = {value: [] for value in sorted({*BONDS, bond})}
    for negative in negatives[:pairs]:
        on_step(f"Scoring {names[positive]} against {names[negative]}")
        task = sample_task(dataset, positive, [negative], side, seed)
        tasks.append(task)
        classes = (names[positive], names[negative])
        class_pairs.append(Pair(classes, task.train_count, task.test_count))
        pair_scores.append(_score_kernels(task, representations, device))
        for value, accuracies in bond_accuracies.items():
            gram = _compute_gram(replace(tnr, bond=value), task.images, device)
            accuracies.append(task.compute_accuracy(gram))
    pooled_scores = {}
    if len(negatives) > 1:
        on_step(f"Scoring {names[positive]} against all other classes")
        pooled_task = sample_task(dataset, positive, negatives, side, seed)
        pooled_scores = _score_kernels(pooled_task, representations, device)

    on_step("Measuring entropies, circuits and retrieval")
    images = _select_profile_images(tasks[0])
    example = images[images.any((1, 2)).argmax()]
    grams = {}
    retrieved = {}
    profiles = {}
    for name, representation in representations.items():
        grams[name] = _compute_gram(representation, images, device)
        retrieved[name] = _retrieve_example(replace(representation, seed=seed), example)
        profiles[name] = _build_profile(
            representation, images, grams[name], example, retrieved[name]
        )
    findings = Findings(
        seed,
        side,
        bond,
        pairs=tuple(class_pairs),
        blank_images=sum(int((~task.images.any((1, 2))).sum()) for task in tasks),
        kernels={
            name: _combine_scores([scores[name] for scores in pair_scores], pooled_scores.get(name))
            for name in pair_scores[0]
        },
        bonds={value: Accuracy.from_pairs(scores) for value, scores in bond_accuracies.items()},
        representations=profiles,
        training_copies=copy_count,
    )
    return Study(findings, grams, example, retrieved)


def _drop_training_copies(dataset: Dataset) -> tuple[Dataset, int]:
    """Remove the test images that are copies of training images, and count them."""
    is_copy = find_training_copies(dataset)
    test = LabelledImages(dataset.test.images[~is_copy], dataset.test.labels[~is_copy])
    if is_copy.any() and len(np.unique(test.labels)) < 2:
        raise DataError(
            f"{dataset.source}: {is_copy.sum():,} of the {len(is_copy):,} test images are copies "
            "of training images, which leaves fewer than two classes to score"
        )
    return replace(dataset, test=test), int(is_copy.sum())


def _compute_gram(
    representation: Representation, images: NDArray[np.uint8], device: torch.device
) -> Float64Array:
    pixels = torch.tensor(images, dtype=torch.float64, device=device)
    gram: Float64Array = representation.kernel(pixels).numpy(force=True)
    return gram


def _score_kernels(
    task: BinaryTask, representations: Mapping[str, Representation], device: torch.device
) -> dict[str, TaskScores]:
    grams = {
        name: _compute_gram(representation, task.images, device)
        for name, representation in representations.items()
    }
    rows = task.images.reshape(len(task.images), -1) / 255
    gamma = 1 / (rows.shape[1] * (rows[: task.train_count].var() or 1))  # scikit-learn's "scale"
    grams |= {
        "Linear": linear_kernel(rows),
        "Cosine": cosine_similarity(rows),
        "Polynomial": polynomial_kernel(rows, degree=3, gamma=gamma, coef0=1),
        "RBF": rbf_kernel(rows, gamma=gamma),
    }
    with ThreadPoolExecutor(torch.get_num_threads()) as executor:  # The solver releases the GIL.
        return dict(zip(grams, executor.map(task.compute_scores, grams.values()), strict=True))


def _combine_scores(pair_scores: Sequence[TaskScores], pooled: TaskScores | None) -> Scores:
    return Scores(
        fixed=Accuracy.from_pairs([scores.fixed_accuracy for scores in pair_scores]),
        tuned=Accuracy.from_pairs([scores.tuned_accuracy for scores in pair_scores]),
        penalties=tuple(scores.penalty for scores in pair_scores),
        pooled_fixed=None if pooled is None else pooled.fixed_accuracy,
        pooled_tuned=None if pooled is None else pooled.tuned_accuracy,
    )


def _select_profile_images(task: BinaryTask) -> NDArray[np.uint8]:
    """Return training images of the positive class, followed by as many of the negative one."""
    images = task.images[: task.train_count]
    is_positive = task.is_positive[: task.train_count]
    count = _PROFILE_IMAGE_COUNT // 2
    return np.concatenate([images[is_positive][:count], images[~is_positive][:count]])


def _retrieve_example(representation: Representation, image: NDArray[np.uint8]) -> list[Retrieved]:
    norm = None
    if isinstance(representation, AmplitudeRepresentation):
        norm = representation.norm(image)
    return [
        representation.retrieve(representation.sample(image, shots), image.shape, norm=norm)
        for shots in SHOTS
    ]


def _build_profile(
    representation: Representation,
    images: NDArray[np.uint8],
    gram: Float64Array,
    example: NDArray[np.uint8],
    retrieved: list[Retrieved],
) -> Profile:
    low, high = np.percentile(gram[np.triu_indices(len(gram), 1)], [10, 90]).tolist()
    errors = [math.sqrt(np.mean((image - example) ** 2)) / 255 for image, _ in retrieved]
    return Profile(
        qubits=representation.qubits(example.shape),
        gates=representation.gate_counts(example),
        entropy=representation.entropy(images),
        entropy_2=representation.entropy(images, 2),
        kernel_entropy=representation.kernel_entropy(images),
        typical_entries=(low, high),
        retrieval_errors=dict(zip(SHOTS, errors, strict=True)),
    )
