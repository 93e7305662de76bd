"""The architectures. A new built-in one is a file here and a line in `registry.BUILT_IN`.

Shapes: B rows, D numeric fields, V entries of float vectors, F categorical fields, K the embedding dimension,
L items of a list, T tasks.
"""
