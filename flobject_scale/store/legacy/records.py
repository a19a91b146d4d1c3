"""Settings and file notes that earlier releases wrote to the log. They are converted as the log is parsed."""

from typing import Any

from flobject_scale.store.folder import File

OLD_CATALOGUE_FOLDER = "ledger/"  # format 1 kept its receipts there
_EVERY_FRAME = 2  # the stored value of `stages.coverage.Coverage.EVERY_FRAME`


def current_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a store's or a model's settings with `index.type=auto` replaced by the type that it stood for."""
    if settings.get("index.type") == "auto":
        return settings | {"index.type": "compact"}
    return settings


def current_file(file: File) -> File:
    """Add the coverage note to a file of shots that has none. Such a file was always complete."""
    if file.path.startswith("shots/") and "coverage" not in file.notes:
        return file.model_copy(update={"notes": file.notes | {"coverage": _EVERY_FRAME}})
    return file
