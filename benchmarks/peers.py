"""The same models in MerLin and Perceval. A function returns None if its peer is missing."""

from importlib.util import find_spec


def is_installed(*modules):
    return all(find_spec(module) for module in modules)


def build_alternating_state(mode_count, photon_count):
    return [int(mode % 2 == 0 and mode < 2 * photon_count) for mode in range(mode_count)]


def build_perceval_mesh(mode_count, name):
    """Return a rectangular mesh whose parameter names start with w."""
    import perceval as pcvl

    def build_cell(index):
        inner = pcvl.PS(pcvl.P(f"w{name}a{index}"))
        outer = pcvl.PS(pcvl.P(f"w{name}b{index}"))
        return pcvl.BS() // inner // pcvl.BS() // outer

    return pcvl.GenericInterferometer(
        mode_count, build_cell, shape=pcvl.InterferometerShape.RECTANGLE
    )


def build_perceval_encoder(mode_count):
    """Return a mesh, a phase on each mode whose name starts with x, and a second mesh."""
    import perceval as pcvl

    circuit = pcvl.Circuit(mode_count).add(0, build_perceval_mesh(mode_count, "l"), merge=True)
    for mode in range(mode_count):
        circuit.add(mode, pcvl.PS(pcvl.P(f"x{mode}")))
    return circuit.add(0, build_perceval_mesh(mode_count, "r"), merge=True)


def build_merlin_amplitude_layer(mode_count, photon_count):
    if not is_installed("merlin", "perceval"):
        return None
    import merlin

    strategy = merlin.MeasurementStrategy.probs(merlin.ComputationSpace.FOCK)
    return merlin.QuantumLayer(
        circuit=build_perceval_mesh(mode_count, ""),
        n_photons=photon_count,
        trainable_parameters=["w"],
        measurement_strategy=strategy,
    )


def build_merlin_layer(mode_count, photon_count, readout="Probabilities", **options):
    if not is_installed("merlin", "perceval"):
        return None
    import merlin

    measure = merlin.MeasurementStrategy
    space = merlin.ComputationSpace
    strategies = {
        "Probabilities": lambda: measure.probs(space.FOCK),
        "CollisionFree": lambda: measure.probs(space.UNBUNCHED),
        "MeanCounts": lambda: measure.mode_expectations(space.FOCK),
    }
    return merlin.QuantumLayer(
        input_size=mode_count,
        circuit=build_perceval_encoder(mode_count),
        input_state=build_alternating_state(mode_count, photon_count),
        trainable_parameters=["w"],
        input_parameters=["x"],
        measurement_strategy=strategies[readout](),
        **options,
    )


def prepare_perceval_distribution(unitary, state):
    """Return a call of Perceval's SLOS that reuses its tables and is given the matrix."""
    if not is_installed("perceval"):
        return None
    import perceval as pcvl

    circuit = pcvl.Unitary(pcvl.Matrix(unitary.numpy()))
    state = pcvl.BasicState(state)
    backend = pcvl.SLOSBackend()

    def compute_distribution():
        backend.set_circuit(circuit)
        backend.set_input_state(state)
        return backend.all_prob()

    return compute_distribution
