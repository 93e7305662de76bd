"""A run as a model to serve.

`inputs` and `examples` read requests, `recipe` (with `transforms` and `times`) encodes them, and `scorer` applies the
model. `servable` saves these as a SavedModel, and `onnx` saves the scorer alone. `export` publishes either, once it
has passed its `check` on the rows of `probes`.
"""
