"""Finds each user's best items with a retrieval model, and measures, exports and serves that.

A `retriever.Retriever` is what all of those use. Only `neural` loads TensorFlow, so `covisit` runs without it.
"""
