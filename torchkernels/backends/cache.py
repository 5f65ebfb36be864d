"""Compiled code on disk. An entry is named by a hash of everything that affects it, and checked when read."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("TORCHKERNELS_CACHE") or platformdirs.user_cache_dir("torchkernels"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`. A missing, damaged or unwritable cache only costs a call to `build`."""
    path = folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST]:
            return stored[_DIGEST:]
    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            draft = Path(staging, path.name)
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    return content
