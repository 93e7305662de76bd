"""Generated logs with a planted signal.

The distribution of rows, a `World`, depends on the kind and the day alone. The seed only samples rows from it, so a
model trained on one seed's logs can be tested on another's.
"""
