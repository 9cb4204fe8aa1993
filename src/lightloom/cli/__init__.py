"""The `lightloom` command. Each command defers its imports, so that `--help` is fast."""

from lightloom.cli._app import main

__all__ = ["main"]
