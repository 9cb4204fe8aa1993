"""Triton kernels. They are imported only when a tensor is on a GPU.

Complex numbers are pairs of real numbers, and backward passes carry PyTorch's gradients. There are
no atomics: each program accumulates into its own row, and the rows are summed in a fixed order.
Memory offsets are 64-bit. The threads of a program see each other's writes only after
`tl.debug_barrier()`.
"""
