"""Talks to the hub through huggingface_hub, and turns its failures into plain messages."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from inferloom.errors import ModelFileError, suggest
from inferloom.loader import Progress
from inferloom_hub._cache import is_commit
from inferloom_hub._progress import DownloadProgress

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_REQUEST_SECONDS = 10
_RETRY_SECONDS = 30
_BUSY_STATUSES = (429, 502, 503, 504)
_TOKEN_ADVICE = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"

_log = logging.getLogger("inferloom.hub")


class Unreachable(ModelFileError):
    """The hub did not answer, or its answer was not about the repository."""


class Remote:
    def __init__(self, repository: str, revision: str, progress: Progress | None):
        from huggingface_hub import constants

        self._repository = repository
        self._revision = revision
        self._progress = progress
        self._endpoint = constants.ENDPOINT

    def list_files(self) -> tuple[str, dict[str, int]]:
        """The revision's commit, and the size of each file: 0 where a mirror omits it."""
        with self._translating_errors():
            try:
                info = self._describe()
            except (ValueError, TypeError, KeyError) as cause:  # such as a proxy's sign-in page
                raise self._unreachable("its answer is not a model's description") from cause
        if not is_commit(info.sha or ""):
            raise self._unreachable("its answer names no commit")
        if is_commit(self._revision) and info.sha != self._revision:
            raise self._unreachable(f"its answer is about another commit, {info.sha}")
        return str(info.sha), {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def download(self, commit: str, sizes: Mapping[str, int]) -> None:
        from huggingface_hub import hf_hub_download

        combined = DownloadProgress(f"Downloading {self._repository}", sizes, self._progress)
        for name in sizes:
            with self._translating_errors():
                path = hf_hub_download(
                    self._repository,
                    name,
                    revision=commit,
                    endpoint=self._endpoint,
                    tqdm_class=combined.bar_class(name),
                )
            combined.finish(name, Path(path).stat().st_size)

    def download_start(self, commit: str, name: str, size: int, target: Path) -> None:
        """Fetch up to `size` bytes of a file. A failure is left for the download to report."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf_hub_url(self._repository, name, revision=commit, endpoint=self._endpoint)
        headers = {**build_hf_headers(), "Range": f"bytes=0-{size - 1}"}
        with (
            contextlib.suppress(ModelFileError),
            self._translating_errors(),
            target.open("wb") as stream,
            get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_REQUEST_SECONDS
            ) as response,
        ):
            for chunk in response.raise_for_status().iter_bytes():
                stream.write(chunk)
                if stream.tell() >= size:  # a mirror may ignore the range
                    break

    def _describe(self) -> "ModelInfo":
        """Ask again while the hub is busy, as huggingface_hub does only for downloads."""
        from huggingface_hub import HfApi, errors

        deadline, backoff = time.monotonic() + _RETRY_SECONDS, 1
        while True:
            try:
                return HfApi(endpoint=self._endpoint).model_info(
                    self._repository,
                    revision=None if self._revision == "main" else self._revision,
                    files_metadata=True,
                    timeout=_REQUEST_SECONDS,
                )
            except errors.HfHubHTTPError as error:
                status = error.response.status_code
                asked = error.response.headers.get("Retry-After", "")
                wait = max(backoff, float(asked) if asked.isdecimal() else 0)
                if status not in _BUSY_STATUSES or time.monotonic() + wait > deadline:
                    raise
            _log.warning("The hub answered %d. Asking again in %d s.", status, wait)
            time.sleep(wait)
            backoff *= 2

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        # Its bases are OSError and the root error of the HTTP client that this version uses.
        failures = errors.HfHubHTTPError.__bases__
        try:
            yield
        except Exception as error:
            if not isinstance(error, (*failures, getattr(errors, "XetDownloadError", OSError))):
                raise
            wrapped = isinstance(error, errors.LocalEntryNotFoundError)
            raise self._translate(error.__cause__ or error if wrapped else error) from error

    def _translate(self, error: BaseException) -> ModelFileError:
        from huggingface_hub import constants, errors

        name = self._repository
        if isinstance(error, errors.GatedRepoError):
            return ModelFileError(
                f"{name} is gated. Accept its terms at {self._endpoint}/{name}, "
                f"then {_TOKEN_ADVICE}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelFileError(f"{name} has no commit, branch or tag {self._revision!r}.")
        if isinstance(error, errors.RepositoryNotFoundError):
            return ModelFileError(
                f"{name} is neither a file or folder here nor a model on the hub."
                f"{_suggest_path(name)} If it is a private model, {_TOKEN_ADVICE}."
            )
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            answer = f"it answered {status} for {error.response.url}"
            if status in (401, 403):
                return ModelFileError(f"The hub refused {name}: {answer}. Try to {_TOKEN_ADVICE}.")
            if status == 404:
                return ModelFileError(
                    f"{name} cannot be found here or on the hub: {answer}.{_suggest_path(name)}"
                )
            if status == 429:
                answer += f", as it limits requests. Wait, or {_TOKEN_ADVICE}"
            return self._unreachable(answer)
        if isinstance(error, errors.OfflineModeIsEnabled):
            return self._unreachable("HF_HUB_OFFLINE is set")
        if type(error).__module__ == "builtins" and getattr(error, "errno", None):
            return ModelFileError(
                f"Cannot store {name} in {constants.HF_HUB_CACHE}: {error}. "
                "Make room there, or set HF_HOME to another folder."
            )
        return self._unreachable(str(error).partition("\n")[0] or type(error).__name__)

    def _unreachable(self, reason: str) -> Unreachable:
        pinned = "" if self._revision == "main" else f" at {self._revision!r}"
        return Unreachable(
            f"{self._repository} is not a file or folder here, nor wholly in the cache{pinned}, "
            f"and the hub at {self._endpoint} cannot be reached: {reason.rstrip('.')}."
            + (_suggest_path(self._repository) or " Check the connection, or give a local path.")
        )


def _suggest_path(repository: str) -> str:
    """An id is also a relative path, and may be a mistyped one."""
    try:
        return suggest(repository, (path.as_posix() for path in Path(repository).parent.iterdir()))
    except OSError:
        return ""
