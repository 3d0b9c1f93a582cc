"""`unstall cache`"""

import time
from typing import Annotated

from typer import Argument, Option

from unstall.core.errors import UnstallError


def cache(
    action: Annotated[str, Argument(metavar="[list|clear]", help="What to do.")] = "list",
    clear: Annotated[bool, Option("--clear", help="Another way to say clear.")] = False,
) -> None:
    """List or clear the packed weights that let a model start at once."""
    from unstall.core import checks
    from unstall.core.sizes import format_bytes
    from unstall.quant import packed_cache

    clear = checks.choice("The action", action, ("list", "clear")) == "clear" or clear
    folder = packed_cache.folder()
    kept = []
    try:
        entries = packed_cache.entries()
        for entry in entries:
            if clear:
                try:
                    entry.path.unlink(missing_ok=True)
                except PermissionError:  # Windows deletes no file that is mapped
                    kept.append(entry)
            else:
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
                print(f"{format_bytes(entry.size):>10}  {used}  {_printable(entry.title())}")
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UnstallError(
            f"Cannot {'clear' if clear else 'list'} the cache: {error.filename}: {error.strerror}. "
            "Check that UNSTALL_CACHE names a folder that you may use."
        ) from None
    if kept:
        raise UnstallError(
            f"Cannot clear the cache: {len(kept)} of its {len(entries)} files could not be removed, such as "
            f"{kept[0].path}. Close any program that has the model loaded, and check that you may write in that folder."
        )
    total = f"{len(entries)} file{'s' * (len(entries) != 1)} ({format_bytes(sum(entry.size for entry in entries))})"
    if clear:
        print(f"Removed {total} from {folder}")
    else:
        print(f"{total} in {folder}; the limit is {format_bytes(packed_cache.limit())}")


def _printable(text: str) -> str:
    """A label comes from a file, and must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
