"""Where tasks run: on this machine's cores (`local`) or on Spark (`spark`). `base.Engine` is all that stages see."""
