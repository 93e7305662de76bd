"""One file for each command. Its function is also the Python API's."""
