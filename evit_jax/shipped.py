"""Where the shipped configs and launch templates are."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """Returns `configs` or `launch`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / "_shipped" / name if (package / "_shipped").is_dir() else package.parent / name
