"""Has the report say that a stand-in ran. Kernels import nothing of the harness, which listens to this logger."""

import logging


def note_use(of: str) -> None:
    logging.getLogger("kernvet.notes").info(f"A stand-in ran in place of {of}, so that call itself was not verified.")


def refuse(function: str, **arguments: object) -> None:
    """Raises for any of the `arguments` that is in use: ignoring one would be blamed on the framework."""
    for name in (name for name, in_use in arguments.items() if in_use):
        raise NotImplementedError(f"kernvet's stand-in for {function} does not support {name}")
