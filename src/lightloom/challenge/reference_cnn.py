"""The challenge's classical reference: a small CNN that reaches about 97%."""

from lightloom.challenge._training.method import Method
from lightloom.challenge.annotator import TUNED_CNN, CNNSettings, build_cnn

METHOD = Method(
    "reference-cnn",
    build_cnn,
    {"tuned": TUNED_CNN, "paper": CNNSettings(epochs=10, batch_size=64, learning_rate=1e-3)},
    summary="The challenge's classical reference: a few convolutions and a linear layer",
    published=0.97,
    quick={"epochs": 5},
)
