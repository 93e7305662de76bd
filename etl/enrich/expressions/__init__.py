"""Expressions in Spark SQL's spelling, computed with Arrow and NumPy. docs/enrich.md lists what they may use.

`syntax` turns the text into a tree, and `formula` walks it over a batch of rows. Each step gives a `values.Value`,
whose type `casts` can change. The functions are in `logic`, `maths`, `texts`, `dates` and `lists`. Types never depend
on the data, so an expression is checked by computing it for one row of nulls.
"""
