"""Replacing files so that a crash or a full disk leaves the old ones whole."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def staging(folder: Path, last: str = "", stale: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, its files move into `folder`.

    Nothing moves until everything is on disk. The file named `last` moves after the others, and
    then the `stale` ones are deleted, in order. A `folder` that did not exist appears whole.
    """
    exists = folder.exists()
    folder.parent.mkdir(parents=True, exist_ok=True)
    home = folder if exists else folder.parent  # A rename cannot leave its file system.
    with tempfile.TemporaryDirectory(prefix=".jax-mx-", suffix=".tmp", dir=home) as private:
        stage = Path(private, "new")  # Unlike its parent, it has the user's usual permissions.
        stage.mkdir()
        yield stage
        files = sorted(filter(Path.is_file, stage.rglob("*")), key=lambda x: x == stage / last)
        targets = {file: folder / file.relative_to(stage) for file in files}
        for file, target in targets.items():
            _sync(file)
            if target.exists():
                shutil.copymode(target, file)
        if exists:
            for file, target in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(file, target)
        else:
            _sync(stage)
            os.replace(stage, folder)
    _sync(home)
    for file in stale:
        if file not in targets.values():
            file.unlink(missing_ok=True)
