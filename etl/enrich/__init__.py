"""Adds joins, outcomes, histories, counts and derived columns to logs of events, on either engine.

`spec` is what the user asks for. `plan` checks it against the logs' columns and orders its `steps`, before any row is
read. `job` then reads the logs (`reading`, `parsing`) into `blocks`, runs the steps, and writes Parquet (`writing`,
`latest`). A step that looks at other rows turns them into facts. `lookups` brings each key's facts together, and
`measures` decides what they add up to at a given time. `state` keeps the facts that a later run needs.
"""
