"""Scores rows with the newest of a folder's exports.

Each export runs in a process of its own, the `worker`. So loading one holds up no request, a damaged one cannot bring
the server down, and all its memory is freed when it is replaced. `model` talks to a worker, and `newest` swaps them.
"""
