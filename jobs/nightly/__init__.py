"""The work of `daily`.

`job` reads the job file, `days` finds the logs' days, and `state` records what became of each. `night` takes one day
from its logs to an export, with the `checks` on the way, and `pruning` removes what is no longer needed.
"""
