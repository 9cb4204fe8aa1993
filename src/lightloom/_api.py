"""The public names of the package."""

from lightloom.fock.basis import fock_states
from lightloom.fock.detectors import Detector
from lightloom.fock.dilation import dilate
from lightloom.fock.evolution import amplitudes, mean_counts, probabilities
from lightloom.fock.noise import Noise
from lightloom.fock.partial import partial_measurement
from lightloom.fock.permanent import permanent
from lightloom.fock.sampling import sample
from lightloom.fock.states import AmplitudeEncoding, Superposition, dual_rail, dual_rail_states
from lightloom.interop import PercevalComputer, from_merlin, from_perceval, to_perceval
from lightloom.nn.bins import BinCounts, Marginal
from lightloom.nn.conv import PhotonicConv2d
from lightloom.nn.estimators import SPSA, ParameterShift, Surrogate
from lightloom.nn.fidelity import FidelityKernel
from lightloom.nn.gram import kernel_alignment_loss, nearest_psd
from lightloom.nn.grouping import Grouped
from lightloom.nn.layer import PhotonicLayer
from lightloom.nn.readouts import Amplitudes, CollisionFree, DualRail, Outcomes, Probabilities
from lightloom.nn.statistics import Correlations, MeanCounts
from lightloom.optics.angles import Feature, Weight
from lightloom.optics.circuit import Circuit
from lightloom.optics.decomposition import decompose

__all__ = [
    "SPSA",
    "AmplitudeEncoding",
    "Amplitudes",
    "BinCounts",
    "Circuit",
    "CollisionFree",
    "Correlations",
    "Detector",
    "DualRail",
    "Feature",
    "FidelityKernel",
    "Grouped",
    "Marginal",
    "MeanCounts",
    "Noise",
    "Outcomes",
    "ParameterShift",
    "PercevalComputer",
    "PhotonicConv2d",
    "PhotonicLayer",
    "Probabilities",
    "Superposition",
    "Surrogate",
    "Weight",
    "amplitudes",
    "decompose",
    "dilate",
    "dual_rail",
    "dual_rail_states",
    "fock_states",
    "from_merlin",
    "from_perceval",
    "kernel_alignment_loss",
    "mean_counts",
    "nearest_psd",
    "partial_measurement",
    "permanent",
    "probabilities",
    "sample",
    "to_perceval",
]
