"""Turns a hub name into a folder, through libgodwit-io."""

import ctypes
import os
import shutil
import sys
import time
import warnings

from . import _abi
from ._errors import FileError, GodwitWarning
from ._library import call, encoded_path, io, text_of
from ._worker import Worker

_PATH_MAX = 4096
_BAR_WIDTH = 24
_REDRAW_SECONDS = 0.1


class _ProgressBar:
    def __init__(self) -> None:
        self._drawn_at: float | None = None

    def draw(self, _user: object, file: bytes, done: int, total: int) -> None:
        now = time.monotonic()
        if self._drawn_at is not None and now - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = now
        line = f"{text_of(file)}  {done / 1e6:.1f} MB"
        if total >= 1e5:  # smaller files, and those of unknown size, get no bar
            line += f" of {total / 1e6:.1f}  [{'#' * (_BAR_WIDTH * done // total):{_BAR_WIDTH}}]"
        print(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._drawn_at is not None:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _fetch(name: bytes, tokenizer_only: bool) -> bytes:
    worker = Worker()
    messages: list[bytes] = []
    bar = _ProgressBar()
    desc = _abi.HubDesc()
    io.gw_hub_desc_init(desc, ctypes.sizeof(desc))
    desc.tokenizer_only = tokenizer_only
    desc.cancel = _abi.CancelFn(lambda _user: worker.stopped())
    desc.warning = _abi.WarningFn(lambda _user, message: messages.append(message))
    if sys.stderr is not None and sys.stderr.isatty():
        desc.progress = _abi.DownloadProgressFn(bar.draw)

    folder = ctypes.create_string_buffer(_PATH_MAX)
    try:
        worker.run(call, io.gw_hub_resolve, name, desc, folder, len(folder))
    finally:
        bar.erase()
    for message in messages:
        warnings.warn(text_of(message), GodwitWarning, stacklevel=4)
    return folder.value


def resolve(model: "str | os.PathLike[str]", *, tokenizer_only: bool = False) -> bytes:
    """A path stands for itself; any other string is a name on the hub."""
    path = encoded_path(model, "a folder or a hub name")
    if os.path.exists(path):
        return path
    if isinstance(model, os.PathLike):
        raise FileError(f"{os.fspath(model)}: no such folder")
    return _fetch(path, tokenizer_only)
