"""A hub repository, through the cache that transformers also uses.

The hub's client takes longer to import than a small model takes to load, so a cached snapshot is read without it.
"""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants

from unstall.core.errors import ArgumentError, CapacityError, CheckpointError, UnstallError
from unstall.core.sizes import format_bytes
from unstall.files.folder import Files

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PARALLEL_DOWNLOADS = 4
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Unreachable(CheckpointError):
    """The hub gave no answer, as opposed to a refusal."""


class HubFiles(Files):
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
        self._remote: set[str] | None = None
        self._pin(self._cached_commit())
        if force_download or not all(self.names().intersection(group) for group in needs):
            self.refresh()

    def refresh(self) -> None:
        try:
            if self._remote is None:
                self._list_remote()
        except Unreachable:
            if self._force or not any(self.folder.glob("*")):  # otherwise whoever misses a file will say which
                raise

    def names(self) -> set[str]:
        return super().names() if self._remote is None else self._remote

    def is_local(self, name: str) -> bool:
        return super().is_local(name) and (not self._force or name in self._renewed)

    def fetch(self, names: Sequence[str]) -> list[Path]:
        missing = [name for name in names if not self.is_local(name) and (self._remote is None or name in self._remote)]
        if missing:
            with self._requests(missing[0]):
                self._download(missing)
        return super().fetch(names)

    def size(self, name: str) -> int:
        with self._requests(name):
            from huggingface_hub import get_hf_file_metadata

            return get_hf_file_metadata(self._url(name), token=self._token).size or 0

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with self._requests(name):
            from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

            wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            headers = build_hf_headers(token=self._token) | wanted
            response = get_session().get(self._url(name), headers=headers, timeout=60)
            hf_raise_for_status(response)
            content = response.content if response.status_code == 206 else response.content[start:stop]
            if len(content) != stop - start:
                raise OSError(f"the hub sent {len(content):,} bytes of {stop - start:,}")
            return content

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

    def _list_remote(self) -> None:
        with self._requests("it"):
            from huggingface_hub import HfApi

            info = HfApi(token=self._token).model_info(self.name, revision=self._revision, timeout=30)
            paths = [file.rfilename for file in info.siblings or ()]
            self._remote = {path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)}
            self._pin(str(info.sha))

    def _download(self, names: Sequence[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        from huggingface_hub import hf_hub_download

        def download(name: str) -> None:
            hf_hub_download(
                self.name,
                self._prefix + name,
                revision=self._commit,
                cache_dir=self._cache,
                token=self._token,
                force_download=self._force,
            )
            self._renewed.add(name)

        if large := [name for name in names if name.endswith((".safetensors", ".bin", ".gguf"))]:
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                self._check_disk(sum(pool.map(self.size, large)))
        for name in names:  # on this thread, so that Ctrl-C ends the download
            download(name)
        if self._cached_commit() != self._commit:  # the client records no branch when it is given a commit
            reference = self._store / "refs" / self._revision
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(self._commit)

    def _check_disk(self, needed: int) -> None:
        free = shutil.disk_usage(next(path for path in self._store.parents if path.exists())).free
        if needed > free:
            raise CapacityError(
                f"Downloading {self.name} needs {format_bytes(needed)}, and the disk of {self._cache} has "
                f"{format_bytes(free)} free. Make room, or set HF_HUB_CACHE to a folder on a larger disk."
            )

    @contextmanager
    def _requests(self, wanted: str) -> Iterator[None]:
        subject = f"{self.name} is not a local folder, and {wanted} is not in the cache at {self._cache}"
        if self._offline:
            raise Unreachable(f"{subject}. Downloads are switched off by HF_HUB_OFFLINE or local_files_only.")
        from huggingface_hub import errors

        try:
            yield
        except UnstallError:
            raise
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated. Ask for access at https://huggingface.co/{self.name}, then {_LOG_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {self._revision!r} on the hub.") from error
        except Exception as error:  # the client's HTTP library, and so its errors, change between releases
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (
                401,
                403,
                404,
            ):
                what = self.name if wanted == "it" else f"{wanted} of {self.name}"
                raise CheckpointError(
                    f"{what} was not found, as a local folder or on the hub. Check the spelling; "
                    f"if the repository is private or gated, {_LOG_IN}."
                ) from error
            raise Unreachable(f"{subject}. Downloading failed: {error}") from error
