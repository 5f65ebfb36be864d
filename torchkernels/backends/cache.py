"""Compiled code on disk. An entry is named by a hash of everything that affects it, and checked when read."""

import contextlib
import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("TORCHKERNELS_CACHE") or platformdirs.user_cache_dir("torchkernels"))


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user, or root, can have written it. Windows keeps a user's cache folder private itself."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`. A missing, damaged, unwritable or unsafe cache only costs a call to `build`."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # An entry is run as code, and its checksum guards against damage only.
        if not _is_private(path.parent.stat()):
            warnings.warn(f"Others can write to {path.parent}, so compiled kernels are not cached there.", stacklevel=1)
            return build()
        with path.open("rb") as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
        if hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]
    content = build()
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as staging:
        draft = Path(staging, path.name)
        draft.touch(mode=0o600)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(path)
    return content
