"""The methods of the Perceval Challenge, with one trainer and one run record."""

from lightloom._errors import RunError
from lightloom.challenge._ablations import ABLATIONS, find_ablation
from lightloom.challenge._experiments.challenge import Challenge, Failure, run_challenge
from lightloom.challenge._experiments.comparison import CONFIDENCE as CONFIDENCE
from lightloom.challenge._experiments.comparison import build_scored_mask as build_scored_mask
from lightloom.challenge._experiments.leaderboard import Standing, leaderboard
from lightloom.challenge._experiments.sweep import Measurement, Point, Range, Sweep, SweepResult
from lightloom.challenge._experiments.sweep_runner import run_sweep
from lightloom.challenge._loading import load_run
from lightloom.challenge._models.graphs import SuperpixelGraph as SuperpixelGraph
from lightloom.challenge._models.graphs import connect_nearest_vertices as connect_nearest_vertices
from lightloom.challenge._models.preprocessing import MinMaxScaler
from lightloom.challenge._models.separability import kl_separability
from lightloom.challenge._registry import METHODS, find_method
from lightloom.challenge._training.adam import Adam
from lightloom.challenge._training.checkpoint import find_interrupted_run as find_interrupted_run
from lightloom.challenge._training.classifier import Classifier
from lightloom.challenge._training.imperfections import with_imperfections
from lightloom.challenge._training.learner import Learner
from lightloom.challenge._training.method import Method, Plan, Task
from lightloom.challenge._training.noise_settings import NOISE_PREFIX as NOISE_PREFIX
from lightloom.challenge._training.noise_settings import NoiseSettings as NoiseSettings
from lightloom.challenge._training.pipeline import Pipeline
from lightloom.challenge._training.pixel_statistics import Correction as Correction
from lightloom.challenge._training.provenance import find_pixel_statistics as find_pixel_statistics
from lightloom.challenge._training.provenance import load_other_dataset as load_other_dataset
from lightloom.challenge._training.provenance import reload_dataset as reload_dataset
from lightloom.challenge._training.record import DataDescription, Epoch, Run, RunRecord
from lightloom.challenge._training.record import get_library_versions as get_library_versions
from lightloom.challenge._training.scoring import Score as Score
from lightloom.challenge._training.scoring import compute_score as compute_score
from lightloom.challenge._training.scoring import score
from lightloom.challenge._training.settings import Settings
from lightloom.challenge._training.storage import run_folder, save_run
from lightloom.challenge._training.subsets import held_out
from lightloom.challenge._training.trainer import train
from lightloom.challenge._training.trainer import wrap_memory_errors as wrap_memory_errors

__all__ = [
    "ABLATIONS",
    "METHODS",
    "Adam",
    "Challenge",
    "Classifier",
    "DataDescription",
    "Epoch",
    "Failure",
    "Learner",
    "Measurement",
    "Method",
    "MinMaxScaler",
    "Pipeline",
    "Plan",
    "Point",
    "Range",
    "Run",
    "RunError",
    "RunRecord",
    "Settings",
    "Standing",
    "Sweep",
    "SweepResult",
    "Task",
    "find_ablation",
    "find_method",
    "held_out",
    "kl_separability",
    "leaderboard",
    "load_run",
    "run_challenge",
    "run_folder",
    "run_sweep",
    "save_run",
    "score",
    "train",
    "with_imperfections",
]
