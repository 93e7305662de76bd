"""Turns a run into a model that a server can load.

`inputs` and `examples` read requests, `recipe` (with `transforms` and `times`) encodes them, and `graph` applies the
model. `servable` saves these as a SavedModel, and `onnx` saves the graph alone. `export` publishes either, once it
has passed its `check` on the rows of `probes`.
"""
