"""One module a command. Each has a `typer.Typer` named `app`, which is found and added to the command line."""
