"""The versions that kernvet records in the files that it writes."""

import platform

FORMAT = 1  # of the JSON files; adding a field does not change it


def environment() -> dict[str, str]:
    """Returns the versions of kernvet, torch and Python, since a result may depend on them."""
    import importlib.metadata

    import torch

    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    try:
        return {"kernvet": importlib.metadata.version("kernvet"), **versions}
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return versions
