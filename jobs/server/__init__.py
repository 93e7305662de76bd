"""The HTTP side of `ctrmill serve`.

`app` has the routes, the limits and the token. `service` reads the bodies, and joins the live features of `etl` to the
scoring of `train`. `protocol` is the Open Inference Protocol, `metrics` is Prometheus's, and `running` starts it all.
"""
