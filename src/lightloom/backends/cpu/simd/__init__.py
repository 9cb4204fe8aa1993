"""The language that the CPU kernels are written in: SIMD vectors, raw pointers and records."""
