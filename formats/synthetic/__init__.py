"""Generated logs with a planted signal.

The world (values, frequencies, effects) depends on the kind and the day alone. The seed only picks rows from it, so a
model trained on one seed's logs can be tested on another's.
"""
