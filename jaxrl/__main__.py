"""`python -m jaxrl`."""

from jaxrl.cli.main import console

console()
