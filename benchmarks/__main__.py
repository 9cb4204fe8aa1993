"""Lightloom beside the installed peers: `python -m benchmarks [SUITE ...]`. Use an idle machine."""

import argparse
import warnings
from importlib import import_module

import torch

# The module of each suite, in which the function `run_<suite>` prints its tables.
SUITES = {
    "steps": "steps",
    "sizes": "steps",
    "distribution": "steps",
    "heralds": "selection",
    "g2": "selection",
    "derivatives": "derivatives",
    "noise": "experiments",
    "amplitudes": "experiments",
    "convolution": "experiments",
    "permanents": "permanents",
    "kernels": "permanents",
    "sampling": "sampling",
    "resources": "resources",
    "peak": "peak",
    "methods": "methods",
    "images": "images",
    "estimators": "estimators",
    "interop": "interop",
    "conversion": "conversion",
    "breadth": "breadth",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
parser.add_argument("--only", default="", metavar="PATTERN", help="breadth: the cases to run")
parser.add_argument("--clock", default="wall", choices=["wall", "process"], help="breadth: clock")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"unknown suites: {', '.join(sorted(unknown))}")
warnings.simplefilter("ignore")
torch.manual_seed(0)
print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
for name in arguments.suites or SUITES:
    run_suite = getattr(import_module(f"benchmarks.{SUITES[name]}"), f"run_{name}")
    run_suite(*((arguments.only, arguments.clock) if name == "breadth" else ()))
