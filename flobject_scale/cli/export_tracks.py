"""`flobject export tracks`."""

from typer import Typer

app = Typer()
