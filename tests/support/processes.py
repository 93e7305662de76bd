"""Python in a process of its own."""

import socket
import sys

# Only the tests need these, and TensorFlow and Keras would spend seconds on importing them.
_HIDDEN = "import sys; sys.modules.update(dict.fromkeys(['boto3', 'matplotlib', 'scipy', 'sklearn']))\n"


def python(program, *arguments):
    """The command that runs `program`, as for a user who has none of the tests' packages."""
    return [sys.executable, "-c", _HIDDEN + program, *map(str, arguments)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
