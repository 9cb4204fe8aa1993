"""Numba kernels with explicit SIMD.

`simd` defines the kernel language. `runner` evaluates circuits with the kernels of `gates`, `slos`,
`expansion` and `moments`; `permanents` and `fidelities` use Glynn's formula; `sampling` draws
shots. `threads` launches every kernel.

Terms used throughout:

- A *vector* is one SIMD register of reals, and a *lane* is one of its elements. A *complex vector*
  is a vector of real parts followed by a vector of imaginary parts.
- A *tile* is the group of samples that share the lanes of a vector.
- A *plan* is a record that is built once for a problem; a *job* is the record of one launch.
- The *workspace* is the scratch memory of a launch. It contains one *area* for each worker thread.
  Record fields named `*_offset` and `*_size` count complex vectors unless stated otherwise.
- A *cotangent* is the complex conjugate of PyTorch's gradient. The adjoint of a product is then a
  transpose, and only the two ends of a backward pass conjugate.
"""
