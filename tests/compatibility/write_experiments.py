"""Write the fixtures of `test_stored_experiments.py`.

    python write_experiments.py runs shapes sweep challenge_v2   # with commit c8b9761 (0.3.0)
    python write_experiments.py challenge_v1                     # with commit 5cde1ed

Each fixture is a ZIP archive of the directory that Lightloom wrote, with the expected values.
"""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch

from lightloom import challenge
from lightloom.data import Dataset, LabelledImages

FIXTURES = Path(__file__).parent / "fixtures" / "experiments"
IMAGE_SHAPE = (12, 10)
MAX_TRAINED_VALUES = 20_000
SMALL_SETTINGS = {
    "kernel-svm": {"components": 6, "photons": 2},
    "dilation": {"side": 4, "uploads": 2},
    "qnn": {"modes": 5, "photons": 2},
    "glase": {"modes": 4, "photons": 2, "width": 1},
    "qcnn": {"side": 4},
    "pqk-conv": {"channels": 1, "stride": 3, "hidden": 4},
    "qconv": {},
    "quantum-train": {"bond": 2, "passes": 1, "angles": "exact"},
    "annotator": {"modes": 4, "channels": (2, 2), "encoding": "thumbnail"},
    "hybrid-features": {"components": 6, "width": 4},
    "transfer": {"backbone": "shallow", "pretraining": "train", "pretraining_epochs": 1},
    "ssl": {"hidden": 0, "probe_epochs": 2},
    "graph-permanents": {"vertices": 4, "superpixels": 9},
    "reference-cnn": {"channels": (2, 2)},
}


def build_dataset():
    """Return noisy images whose class is the position of a bright bar."""
    # The stream of RandomState is the same in every NumPy release.
    generator = np.random.RandomState(0)

    def draw_images(image_count):
        labels = np.arange(image_count) % 3
        pixels = generator.randint(0, 128, (image_count, *IMAGE_SHAPE))
        for offset in range(3):
            pixels[np.arange(image_count), 4 * labels + offset] += 120
        return LabelledImages(pixels.astype(np.float32) / 256, labels)

    return Dataset("bars", draw_images(36), draw_images(12), ("top", "middle", "bottom"))


def build_sweep():
    return challenge.Sweep(
        challenge.find_method("qnn"),
        preset="paper",
        grid={"photons": [1, 2], "noise.shots": [None, 50]},
        settings={"epochs": 1, "modes": 4, "width": 4},
        controls=["bottleneck"],
        seeds=2,
    )


def write_runs(directory):
    dataset = build_dataset()
    expected_logits = {}
    for name, method in challenge.METHODS.items():
        for preset in method.presets:
            plan = method.plan(preset).changed(epochs=2, batch_size=12, **SMALL_SETTINGS[name])
            run = challenge.train(plan, dataset, seed=1)
            # The 270,000 weights of `transfer` fit in the repository only if they are periodic.
            for tensor in run.model.state_dict().values():
                if tensor.numel() > MAX_TRAINED_VALUES:
                    values = tensor.view(-1)
                    values.copy_(values[torch.arange(len(values)) % 251])
            challenge.save_run(run, directory / name / preset)
            with torch.no_grad():
                logits = run.model(torch.from_numpy(dataset.test.images))
            expected_logits[f"{name}/{preset}"] = logits.tolist()
    (directory / "expected.json").write_text(json.dumps(expected_logits))


def write_shapes(directory):
    task = challenge.Task((28, 28), 10)
    expected = {}
    for method in challenge.METHODS.values():
        for control in (None, *(baseline.name for baseline in method.controls)):
            for preset in method.presets:
                plan = method.plan(preset, control)
                state = plan.trained.build(task, plan.settings).state_dict()
                expected[f"{plan.name}/{preset}"] = {
                    "shapes": {key: list(tensor.shape) for key, tensor in state.items()},
                    "settings": plan.settings.model_dump(mode="json"),
                    # A sweep's run directories are named by a digest of these.
                    "changed": plan.settings.model_dump(mode="json", exclude_defaults=True),
                }
    (directory / "expected.json").write_text(json.dumps(expected))


def write_sweep(directory):
    from lightloom.report.sweep import write_report

    write_report(challenge.run_sweep(build_sweep(), build_dataset(), directory, processes=1))


def write_challenge(directory):
    from lightloom.report.challenge import write_report

    methods = [challenge.find_method("hybrid-features")]
    result = challenge.run_challenge(
        build_dataset(), directory, methods, quick=True, seeds=2, processes=1
    )
    write_report(result)


WRITERS = {
    "runs": write_runs,
    "shapes": write_shapes,
    "sweep": write_sweep,
    "challenge_v1": write_challenge,
    "challenge_v2": write_challenge,
}


def write_archive(name):
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        zipfile.ZipFile(FIXTURES / f"{name}.zip", "w", zipfile.ZIP_LZMA) as archive,
    ):
        directory = Path(temporary_directory)
        WRITERS[name](directory)
        for path in sorted(directory.rglob("*")):
            # The page is large, and nothing reads it back.
            if path.is_file() and path.name != "report.html":
                archive.write(path, path.relative_to(directory))


if __name__ == "__main__":
    for fixture_name in sys.argv[1:]:
        write_archive(fixture_name)
