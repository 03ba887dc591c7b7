"""Studies of several runs or policies: `run` and `compare`."""
