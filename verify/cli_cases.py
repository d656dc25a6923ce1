"""The commands that take their cases from files or time them: `run`, `export` and `bench`."""

import typer

app = typer.Typer()
