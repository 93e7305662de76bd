"""Runs the stages' tasks on this machine's cores (`local`) or on Spark (`spark`). Stages see only `base.Engine`."""
