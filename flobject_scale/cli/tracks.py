"""`flobject track` and `flobject tracks`."""

from typer import Typer

app = Typer()
