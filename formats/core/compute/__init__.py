"""Running work fast: Numba kernels, threads, and the cores and memory that this process may use."""
