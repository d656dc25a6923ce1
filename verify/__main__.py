import sys

from .ranks.launch import launched


def main() -> None:
    """The command line, alone or on torchrun's ranks."""
    if launch := launched():
        from .ranks.torchrun import run_command

        sys.exit(run_command(launch, _command))
    _command()


def _command() -> None:
    from . import cli

    cli.main()


if __name__ == "__main__":
    main()
