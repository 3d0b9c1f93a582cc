"""A hub repository, through the cache that transformers also uses.

The hub's client takes longer to import than a small model takes to load, so a cached snapshot is read without it.
Other programs fill that cache in part, so a file's absence from it proves nothing. The first load of a snapshot asks
the hub what the commit holds, and keeps that listing in the cache.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants

from unstall.core.errors import ArgumentError, CapacityError, CheckpointError, warn
from unstall.core.sizes import format_bytes
from unstall.files.folder import Files

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PARALLEL_DOWNLOADS = 4
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_WAITS = (1, 2, 4, 8, 8)  # in seconds, as in the hub's own client
_PATIENCE = 60  # the seconds after which no request is tried again
# transformers asks for each of these, and leaves a mark in the cache for one that the repository lacks.
_OPTIONAL_FILES = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)

_Answer = TypeVar("_Answer")


class Unreachable(CheckpointError):
    """The hub gave no answer, as opposed to a refusal."""


class HubFiles(Files):
    is_on_hub = True

    def __init__(
        self,
        name: str,
        needs: Sequence[Sequence[str]],
        revision: str = "main",
        subfolder: str = "",
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
    ) -> None:
        if not isinstance(revision, str) or not re.fullmatch(r"\w[\w./+@-]{0,199}", revision) or ".." in revision:
            raise ArgumentError(f"revision must be a branch, a tag or a commit hash, not {revision!r}.")
        self.name, self._revision, self._token = name, revision, token
        self._prefix = f"{subfolder.strip('/')}/" if subfolder else ""
        self._cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().absolute()
        self._store = self._cache / f"models--{name.replace('/', '--')}"
        self._offline = local_files_only or constants.HF_HUB_OFFLINE
        self._force = force_download
        self._renewed: set[str] = set()
        self._listing: set[str] | None = None  # None: only the downloaded files are known
        self._is_newest = self._gave_up = False
        self._pin(self._cached_commit())
        if force_download or not all(any(map(self.is_local, group)) for group in needs):
            self.refresh()
        elif needs and not self._is_accounted_for():
            self.complete()

    def refresh(self) -> None:
        if self._is_newest:
            return
        try:
            self._list(self._revision, _RETRY_WAITS)
            self._is_newest = True
        except Unreachable as error:
            if self._force or not any(self.folder.glob("*")):  # otherwise whoever misses a file will say which
                raise
            self._use_cached_files(error)

    def complete(self) -> None:
        """Stays at the cached commit, as a newer one would mean downloading the weights again."""
        if self._listing is not None or self._gave_up:
            return
        saved = self._saved_listing()
        if saved is not None and not self._offline:
            self._listing = saved
            return
        try:
            self._list(self._commit, _RETRY_WAITS[:2])
        except CheckpointError as error:
            self._use_cached_files(error)

    def names(self) -> set[str]:
        return super().names() if self._listing is None else self._listing

    def path(self, name: str) -> Path | None:
        path = super().path(name)
        if path is None and self._listing is None and name in (self._saved_listing() or ()):
            warn(f"The cached copy of {self.name} lacks {name}, which is ignored. Load it once with the hub in reach.")
        return path

    def is_local(self, name: str) -> bool:
        return super().is_local(name) and (not self._force or name in self._renewed)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        missing = [name for name in names if not self.is_local(name)]
        if self._listing is not None:
            missing = [name for name in missing if name in self._listing]
        if missing:
            self._download(missing)
        return super().fetch(names)

    def size(self, name: str) -> int:
        def request() -> int:
            from huggingface_hub import get_hf_file_metadata

            return get_hf_file_metadata(self._url(name), token=self._token).size or 0

        return self._ask(name, request)

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        def request() -> bytes:
            from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

            wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers = build_hf_headers(token=self._token) | wanted
            response = get_session().get(self._url(name), headers=headers, timeout=60)
            hf_raise_for_status(response)
            content = response.content if response.status_code == 206 else response.content[start:stop]
            if len(content) != stop - start:
                raise OSError(f"the hub sent {len(content):,} bytes of {stop - start:,}")
            return content

        return self._ask(name, request)

    def _url(self, name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, self._prefix + name, revision=self._commit)

    def _cached_commit(self) -> str:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        reference = self._store / "refs" / self._revision
        return reference.read_text().strip() if os.path.isfile(reference) else "none"

    def _pin(self, commit: str) -> None:
        """Every file comes from the one commit, even if the branch moves meanwhile."""
        self._commit = commit
        self.folder = self._store / "snapshots" / commit / self._prefix

    def _is_accounted_for(self) -> bool:
        marks = self._store / ".no_exist" / self._commit / self._prefix
        return all(self.is_local(name) or os.path.isfile(marks / name) for name in _OPTIONAL_FILES)

    def _listing_path(self) -> Path:
        return self._store / ".unstall" / f"{self._commit}.json"

    def _saved_listing(self) -> set[str] | None:
        with suppress(OSError, ValueError, TypeError, AttributeError):  # the hub is asked again
            return self._within_subfolder(json.loads(self._listing_path().read_bytes()))
        return None

    def _within_subfolder(self, paths: Sequence[str]) -> set[str]:
        return {path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)}

    def _list(self, revision: str, waits: Sequence[float]) -> None:
        def request() -> Any:
            from huggingface_hub import HfApi

            return HfApi(token=self._token).model_info(self.name, revision=revision, timeout=timeout)

        timeout = 30 if revision == self._revision else constants.HF_HUB_ETAG_TIMEOUT
        info = self._ask("it", request, waits)
        if not _COMMIT.fullmatch(str(info.sha)):
            raise Unreachable(f"The hub named no commit for {self.name}. Check HF_ENDPOINT.")
        paths = [file.rfilename for file in info.siblings or ()]
        self._listing = self._within_subfolder(paths)
        self._pin(info.sha)
        with suppress(OSError):  # a read-only cache costs a request at each load
            self._listing_path().parent.mkdir(parents=True, exist_ok=True)
            self._listing_path().write_text(json.dumps(paths))

    def _use_cached_files(self, error: CheckpointError) -> None:
        """Goes on without the hub. Where a listing was saved, `path` names each file that is missed."""
        if not (self._gave_up or self._offline or self._is_accounted_for() or self._saved_listing()):
            reason = str(error.__cause__).partition("\n")[0]
            warn(
                f"The hub did not say whether the cached copy of {self.name} is whole, so it is used as it is "
                f"({reason:.200}). Set HF_HUB_OFFLINE=1 to skip the question."
            )
        self._gave_up = True

    def _download(self, names: Sequence[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        def request(name: str) -> None:
            from huggingface_hub import hf_hub_download

            hf_hub_download(
                self.name,
                self._prefix + name,
                revision=self._commit,
                cache_dir=self._cache,
                token=self._token,
                force_download=self._force,
            )

        if large := [name for name in names if name.endswith((".safetensors", ".bin", ".gguf"))]:
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                self._check_disk(sum(pool.map(self.size, large)))
        for name in names:  # on this thread, so that Ctrl-C ends the download
            self._ask(name, partial(request, name))
            self._renewed.add(name)
        if self._cached_commit() != self._commit:  # the client records no branch when it is given a commit
            reference = self._store / "refs" / self._revision
            with suppress(OSError):  # the next load asks the hub
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self._commit)

    def _check_disk(self, needed: int) -> None:
        free = shutil.disk_usage(next(path for path in self._store.parents if path.exists())).free
        if needed > free:
            raise CapacityError(
                f"Downloading {self.name} needs {format_bytes(needed)}, and the disk of {self._cache} has "
                f"{format_bytes(free)} free. Make room, or set HF_HUB_CACHE to a folder on a larger disk."
            )

    def _ask(self, wanted: str, request: Callable[[], _Answer], waits: Sequence[float] = _RETRY_WAITS) -> _Answer:
        """Makes a request, and makes it again while the hub says that it is busy."""
        subject = f"{self.name} is not a local folder, and {wanted} is not in the cache at {self._cache}"
        if self._offline:
            raise Unreachable(f"{subject}. Downloads are switched off by HF_HUB_OFFLINE or local_files_only.")
        deadline, remaining = time.monotonic() + _PATIENCE, list(waits)
        while True:
            try:
                return request()
            except Exception as error:  # the client's HTTP library, and so its errors, change between releases
                status, retry_after = _status_of(error)
                if status not in _BUSY_STATUSES or not remaining:
                    raise self._refusal(wanted, error) or Unreachable(
                        f"{subject}. Downloading failed: {error}"
                    ) from error
                wait = max(remaining.pop(0), retry_after)
                if time.monotonic() + wait > deadline:
                    raise Unreachable(f"{subject}. The hub is busy, so try again later: {error}") from error
                time.sleep(wait)

    def _refusal(self, wanted: str, error: Exception) -> CheckpointError | None:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"{self.name} is gated. Ask for access at https://huggingface.co/{self.name}, then {_LOG_IN}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(f"{self.name} has no revision {self._revision!r} on the hub.")
        unknown = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        if unknown or _status_of(error)[0] in (401, 403, 404):
            what = self.name if wanted == "it" else f"{wanted} of {self.name}"
            return CheckpointError(
                f"{what} was not found, as a local folder or on the hub. Check the spelling; "
                f"if the repository is private or gated, {_LOG_IN}."
            )
        return None


def _status_of(error: BaseException) -> tuple[int | None, int]:
    """The HTTP status behind an error, which the client may have wrapped, and the seconds that it asks to wait."""
    for candidate in (error, error.__cause__):
        if (response := getattr(candidate, "response", None)) is not None:
            seconds = response.headers.get("Retry-After", "")
            return response.status_code, int(seconds) if seconds.isdecimal() else 0
    return None, 0
