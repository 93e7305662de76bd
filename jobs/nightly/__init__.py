"""The work of `daily`.

`job` reads the job file, `days` and `dates` find the logs' days, and `state` records what became of each. `night` takes
one day from its logs to an export: through `enriching`, and past the `checks` of its `day_signals`. Afterwards
`pruning` removes what is no longer needed, `health` judges the job, and `page` and `telling` pass that on.
"""
