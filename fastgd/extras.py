"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import a module, or say which extra of fastgd brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'This needs {module}, which could not be imported. Run: pip install "fastgd[{extra}]"'
        ) from error
