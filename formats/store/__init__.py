"""Dataset versions: their manifests, tags and leases, and what `ctrmill versions` does with them."""
