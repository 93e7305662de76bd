"""What a model predicts, and how that is trained and measured. Importing it loads no TensorFlow.

A model declares each `task.Task`. `kinds.bind` turns it into a `kind.Kind`, such as `label.Label`, which the rest of
ctrmill uses without asking which kind it is.
"""
