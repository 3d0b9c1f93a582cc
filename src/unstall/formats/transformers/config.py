"""Reading config.json, and saying what a folder is where it has none."""

from typing import Any

from unstall.core.errors import CheckpointError
from unstall.files.folder import Files
from unstall.files.recognise import refuse_foreign_file

CONFIG = "config.json"
MODULES = "modules.json"  # sentence-transformers' list of what makes an embedding


def saved_config(files: Files) -> dict[str, Any]:
    if (config := files.json(CONFIG)) is not None:
        return config
    names = sorted(files.names())
    if "params.json" in names:
        raise CheckpointError(
            f"{files.name} is in its publisher's own format (params.json), not transformers'. "
            "Load the model's transformers version, whose name often ends in -hf."
        )
    for name in names:
        if name.endswith(".bin") and files.is_local(name):
            refuse_foreign_file(files.folder / name)
    raise CheckpointError(f"{files.name} has no config.json. Give the folder or hub name of a transformers checkpoint.")
