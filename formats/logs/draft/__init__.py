"""`init`'s guesses: a first recipe, from a sample of the logs. Nothing that reads logs depends on this folder.

`columns` gathers the sample, `outcomes` finds what to predict, `fields` gives each other column a role with the help of
`cell_types`, and `writing` puts it all down as TOML, each guess beside what it led to.
"""
