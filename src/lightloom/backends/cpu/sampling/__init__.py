"""Drawing shots on the CPU.

`random` draws from enumerated distributions. `sampler` runs Clifford and Clifford's algorithm in
one of two layouts: `tiles` for few photons, and `terms` with `minors` for many.
"""
