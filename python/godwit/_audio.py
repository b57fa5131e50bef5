"""Reads audio files, through libgodwit-io."""

import ctypes
import os
import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._errors import GodwitWarning
from ._inputs import positive, whole_number
from ._library import Handle, call, encoded_path, io, text_of
from ._worker import Worker

SAMPLE_RATE = 16000
AudioPath = str | os.PathLike[str]


def path_bytes(path: AudioPath) -> bytes:
    return encoded_path(path, "the path of an audio file")


def audio_desc(channel: int | None, stopped: Callable[[], bool], messages: list[str]) -> _abi.AudioDesc:
    desc = _abi.AudioDesc()
    io.gw_audio_desc_init(desc, ctypes.sizeof(desc))
    if channel is not None:
        desc.channel = whole_number(channel, "channel")
    desc.cancel = _abi.CancelFn(lambda _user: stopped())
    desc.warning = _abi.WarningFn(lambda _user, message: messages.append(text_of(message)))
    return desc


def open_audio(path: bytes, desc: _abi.AudioDesc) -> Handle:
    return Handle(io.gw_audio_open, io.gw_audio_close, path, desc, owner=desc)


def read_audio(path: AudioPath, *, channel: int | None = None, sample_rate: int = SAMPLE_RATE) -> NDArray[np.float32]:
    """A whole file as mono samples: the mean of its channels, or one of them, counted from 0."""
    worker = Worker()
    messages: list[str] = []
    desc = audio_desc(channel, worker.stopped, messages)
    desc.sample_rate = positive(sample_rate, "sample_rate")
    samples = bytearray()

    def read_all(name: bytes) -> None:
        audio, block, count = open_audio(name, desc), (ctypes.c_float * 65536)(), ctypes.c_size_t(1)
        while count.value:
            call(io.gw_audio_read, audio.address, block, len(block), count)
            samples.extend(memoryview(block)[: count.value])

    worker.run(read_all, path_bytes(path))
    for message in messages:
        warnings.warn(message, GodwitWarning, stacklevel=2)
    return np.frombuffer(samples, np.float32)
