"""Fetching an archive from the first mirror that delivers the right bytes."""

import hashlib
import http.client
import time
import urllib.error
import urllib.request
from pathlib import Path

from filelock import FileLock, Timeout
from rich.progress import BarColumn, DownloadColumn, TimeRemainingColumn, TransferSpeedColumn

from cifar_lab.config.schema.data import DownloadConfig
from cifar_lab.console import progress_bar, say
from cifar_lab.errors import CifarLabError
from cifar_lab.files import writing

_MAX_BYTES = 4_000_000_000
_SLOW_BYTES_PER_SECOND = 200_000
_ROUNDS = 3
_PAUSE = 0.5  # seconds before the second round, and twice that before the third


class _MirrorFailed(Exception):
    def __init__(self, cause: object, reachable: bool = True, speed: float = 0.0) -> None:
        super().__init__(str(cause))
        self.reachable, self.speed = reachable, speed


def download(target: Path, config: DownloadConfig) -> None:
    """Leave the verified archive at `target`. Processes that ask together fetch it once."""
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say(f"Waiting for another process to download {target.name}")
            lock.acquire()
    try:
        if not target.exists():
            _try_mirrors(target, config)
    finally:
        lock.release()


def _try_mirrors(target: Path, config: DownloadConfig) -> None:
    partial = target.with_name(f".{target.name}.part")
    failures: dict[str, _MirrorFailed] = {}
    for attempt in range(_ROUNDS):
        mirrors = [url for url in config.mirrors if url not in failures or failures[url].reachable]
        mirrors.sort(key=lambda url: -failures[url].speed if url in failures else 0)
        time.sleep(_PAUSE * attempt if mirrors else 0)
        for url in mirrors:
            say(f"Downloading {url} to {target.parent}")
            try:
                # A slow host is left in the first round only: slow is better than nothing.
                _fetch(url, partial, config, impatient=attempt == 0 and len(mirrors) > 1)
            except _MirrorFailed as failure:
                failures[url] = failure
            else:
                with writing(target):
                    partial.replace(target)
                return
    causes = "".join(f"\n  {url}: {failure}" for url, failure in failures.items())
    raise CifarLabError(
        f"There is no data in {target.parent}, and the download failed.{causes}\n"
        f"Put {target.name} in that folder, or point data.root at a copy. "
        "To try cifar_lab on synthetic images, use +experiment=demo."
    )


def _fetch(url: str, partial: Path, config: DownloadConfig, impatient: bool) -> None:
    """Keep asking one mirror for the rest while that adds to the file."""
    inherited = _size(partial) > 0
    while True:
        before = _size(partial)
        try:
            _transfer(url, partial, config.timeout_seconds, impatient)
            break
        except (OSError, http.client.HTTPException, ValueError) as error:
            if _size(partial) <= before:
                answered = isinstance(error, urllib.error.HTTPError)
                unreachable = isinstance(error, urllib.error.URLError) and not answered
                cause = error if answered else getattr(error, "reason", error)
                raise _MirrorFailed(cause, reachable=not unreachable) from error
    with partial.open("rb") as file:
        checksum = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if checksum != config.md5:
        partial.unlink()
        if not inherited:
            raise _MirrorFailed(f"its checksum is {checksum}, not {config.md5}")
        _fetch(url, partial, config, impatient)  # the fault may be another mirror's


def _transfer(url: str, partial: Path, timeout: float, impatient: bool) -> None:
    have = _size(partial)
    headers = {"User-Agent": "cifar_lab"} | ({"Range": f"bytes={have}-"} if have else {})
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, headers=headers), None, timeout)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and have:
            return  # nothing is left to fetch; the checksum decides
        raise
    position = have if reply.status == http.HTTPStatus.PARTIAL_CONTENT else 0
    total = position + reply.length if reply.length is not None else None
    started, first = time.monotonic(), position
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with reply, progress_bar(*columns) as bar:
        task = bar.add_task("", total=total, completed=position)
        while chunk := reply.read1(1 << 18):
            # A host that ignores Range starts over, and what is already here is skipped.
            with writing(partial), partial.open("ab") as file:
                file.write(chunk[max(have - position, 0) :])
            position += len(chunk)
            bar.update(task, completed=position)
            if position > _MAX_BYTES:
                partial.unlink()
                raise _MirrorFailed("it sends far too much")
            elapsed = time.monotonic() - started
            if (
                impatient
                and elapsed > timeout
                and position - first < _SLOW_BYTES_PER_SECOND * elapsed
            ):
                raise _MirrorFailed("it is too slow", speed=(position - first) / elapsed)
    if position == 0 or (total is not None and position < total):
        raise ConnectionError("the connection was cut")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
