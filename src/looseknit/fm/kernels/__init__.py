"""The loops that Numba compiles. They allocate nothing: callers size every array."""
