"""`flobject events`."""

from typer import Typer

app = Typer()
