"""Which fields earn their cost. `methods` lists the ways to tell."""
