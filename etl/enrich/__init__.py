"""Adds joins, outcomes, histories, counts and derived columns to logs of events, in Spark SQL.

`spec` is what the user asks for. `plan` checks it against the logs' columns and orders its steps, before any row is
read. `job` then reads the logs (`reading`), runs the `steps`, and writes Parquet (`writing`, `latest`). Every step that
looks at other rows does so through `timeline`, the one place that decides what was known when.
"""
