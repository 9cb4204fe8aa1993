"""Loading a saved run, which needs the registry to find its method."""

from typing import Any

from lightloom._devices import DeviceLike, find_device
from lightloom._errors import RunError
from lightloom._io import RESULT, PathLike, check_run_directory, expand_path
from lightloom.challenge._registry import find_method
from lightloom.challenge._training.method import Method
from lightloom.challenge._training.record import Run
from lightloom.challenge._training.storage import read_record, restore_run


def load_run(
    folder: PathLike, method: Method[Any] | None = None, *, device: DeviceLike = "cpu"
) -> Run:
    """Rebuild a saved run's model, including its preprocessing.

    Args:
        folder: The directory that `save_run` or a command wrote.
        method: The run's method, if it is not a built-in one.
        device: Where to put the model.

    Returns:
        The run, with its model in evaluation mode.

    Raises:
        RunError: If a file is missing, damaged, of another format version or of another method.

    Example:
        >>> from lightloom.data import load_dataset
        >>> plan = find_method("qnn").plan(control="mlp").changed(epochs=1, train_images=50)
        >>> save_run(train(plan, load_dataset()), "first-run")
        >>> load_run("first-run").model(torch.rand(2, 28, 28)).shape
        torch.Size([2, 10])
    """
    directory = expand_path(folder)
    device = find_device(device)
    check_run_directory(directory)
    record = read_record(directory / RESULT)
    method = method or find_method(record.method)
    if method.name != record.method:
        raise RunError(f"{directory} holds a run of {record.method!r}, not of {method.name!r}")
    return restore_run(directory, record, method, device)
