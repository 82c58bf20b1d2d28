"""`fuser.load`, which opens both kinds of file and imports only what the one at hand needs."""

from __future__ import annotations

from collections.abc import Collection
from os import PathLike
from typing import Any

from fuser.runtime.common.ir_lock import garbage_collector_paused

_ZIP_MAGIC = b"PK"


def load(path: str | PathLike[str], *, custom_ops: Collection[str] = ()) -> Any:
    """The model that `fuser.export` wrote, or the definition that `fd.save` did.

    An exported model may call only those `custom_ops`, such as `"library::op"`, that are listed.
    Raises `ValueError` for a damaged or foreign file.
    """
    with open(path, "rb") as file:
        is_exported = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
    if is_exported:
        with garbage_collector_paused():  # the imports would set off full collections
            from fuser.runtime.exported.model import ExportedModel

            return ExportedModel(path, custom_ops)
    from fuser.frontend import definition

    return definition.load(path)
