"""Strong linear optical simulation (SLOS): all output amplitudes, adding one photon at a time.

Level k of the Fock space holds the states of k photons. The output state is a product of one linear
form in the creation operators for each input photon, and each factor maps one level to the next.

The CPU has two planners where CUDA has one. `lightloom.backends.cpu.expansion` evaluates any sum of
such products with one sample in each lane and whole levels in memory. The planner here handles only
a single product, which lets it split the modes into two halves. A single sample then fills the
lanes, the index tables cover only the halves, and the top level is produced in parts that stay in
the cache. It also has the collision-free variant. A GPU needs none of this layout, because its
threads gather from arbitrary addresses. Both CPU planners use the kernels in `transitions` and
`outcomes`.
"""
