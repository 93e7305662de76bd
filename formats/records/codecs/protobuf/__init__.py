"""Compiled kernels for the protobuf messages of TFRecord and OFRecord. Importing any of these modules loads Numba."""
