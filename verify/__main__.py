import sys

from .ranks.torchrun.launch import launched


def main() -> None:
    """The command line, alone or on torchrun's ranks."""
    if launch := launched():
        from .ranks.torchrun.world import run_command

        sys.exit(run_command(launch, _command))
    _command()


def _command() -> None:
    from .cli import main

    main.main()


if __name__ == "__main__":
    main()
