"""A run as a SavedModel: its recipe in TensorFlow ops (`recipe`), the model around it (`servable`), and the check that
it passes (`check`, on the rows of `probes`) before it is published (`export`).
"""
