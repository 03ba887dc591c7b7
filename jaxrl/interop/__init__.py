"""Environment export and conformance: `to_gymnasium` and `check_env`."""
