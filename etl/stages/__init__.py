"""The passes of `prepare`: scan, parse, count, number and write."""
