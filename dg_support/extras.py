"""Imports the optional packages."""

import importlib
from typing import Any

from dg_common import InputError


def import_extra(module: str, feature: object, packages: str | None = None) -> Any:
    """Return the module, or raise an InputError with the command that installs `packages`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{feature} needs: pip install {packages or module}") from error
