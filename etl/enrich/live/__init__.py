"""Gives a server the values that `enrich` would give, from a state of `enrich` and the events since.

`loading` reads the state and the side tables into `features`, which runs the plan's own steps on the few rows of a
request, as `inputs` has typed them. Facts lie on `shelves`, which `spill` to disk. `store` writes each batch of events
to the `journal` before it counts, and applies the journal again to each newer state.
"""
