"""Feeds recordings to gw_transcribe(), and gathers what it finds."""

import ctypes
import difflib
import functools
import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._audio import AudioPath, audio_desc, open_audio, path_bytes
from ._errors import BY_STATUS, CancelledError, Error, GodwitWarning, InvalidError
from ._inputs import Batch, as_numpy, c_string, whole_number
from ._library import Handle, core, io, text_of
from ._sessions import SessionPool
from ._transcript import Segment, Transcript, segment_of
from ._worker import Worker

Audio = AudioPath | NDArray[np.floating[Any]]
Recordings = list[Any] | tuple[Audio, ...] | Iterator[Audio]

_COUNTS = {
    "temperature": "temperature_count",
    "suppress_tokens": "suppress_token_count",
    "clip_timestamps": "clip_timestamp_count",
}
_WHOLE_NUMBERS = {"beam_size", "best_of", "sample_len", "batch_size", "look_ahead", "seed"}
_TYPES = {name: kind for name, kind, *_ in _abi.TranscribeOptions._fields_ if name not in ("size", *_COUNTS.values())}
_STATUS_OF = {kind: status for status, kind in BY_STATUS.items()}
_READ_AHEAD_SECONDS = 60
_FAR_TOO_LOUD = 100


def _real(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise InvalidError(f"{name} must be a number, not {value!r}")
    return float(value)


def _numbers(value: Any, name: str) -> "ctypes.Array[Any]":
    """One number, several, or a string with commas between them, as OpenAI's functions take."""
    are_ids = name == "suppress_tokens"
    if isinstance(value, str):
        try:
            value = [(int if are_ids else float)(part) for part in value.split(",") if part.strip()]
        except ValueError:
            raise InvalidError(f"{name} must be numbers between commas, not {value!r}") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    items = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    if are_ids:
        return (ctypes.c_int32 * len(items))(*(whole_number(item, name, lowest=-1) for item in items))
    return (ctypes.c_double * len(items))(*(_real(item, name) for item in items))


def _set_option(options: _abi.TranscribeOptions, name: str, value: object) -> None:
    kind = _TYPES[name]
    if name in _COUNTS:
        value = _numbers(value, name)
        setattr(options, _COUNTS[name], len(value))
    elif kind is ctypes.c_double:
        value = math.nan if value is None else _real(value, name)
    elif value is None:
        return
    elif kind is ctypes.c_char_p:
        value = c_string(value, name)
    elif name in _WHOLE_NUMBERS:
        value = whole_number(value, name, highest=2**64 - 1 if name == "seed" else 2**31 - 1)
    elif not isinstance(value, bool | int | np.bool_) or value not in (0, 1):
        raise InvalidError(f"{name} must be True or False, not {value!r}")
    else:
        value = bool(value)
    setattr(options, name, value)


def _options(given: Mapping[str, object]) -> _abi.TranscribeOptions:
    options = _abi.TranscribeOptions()
    core.gw_transcribe_options_init(options, ctypes.sizeof(options))
    instead = {
        "fp16": "give dtype to godwit.load()",
        "verbose": "on_segment is given each segment",
        "prompt": "use initial_prompt",
        "num_beams": "use beam_size",
    }
    for name, value in given.items():
        if name not in _TYPES:
            hints = [instead[name]] if name in instead else []
            hints += [f"did you mean {near}?" for near in difflib.get_close_matches(name, _TYPES, 1)]
            raise InvalidError(": ".join([f"transcribe has no option {name}", *hints[:1]]))
        _set_option(options, name, value)
    return options


def _samples(audio: object) -> NDArray[np.float32]:
    if isinstance(audio, bytes | bytearray) or hasattr(audio, "read"):
        raise InvalidError(f"audio must be a path or an array of samples, not {type(audio).__name__}")
    samples = as_numpy(audio, "audio")
    if samples.dtype.kind in "iu":
        raise InvalidError(f"samples must be floats from -1 to 1, not {samples.dtype}: divide 16-bit ones by 32768")
    if samples.dtype.kind != "f":
        raise InvalidError(f"audio must be a path or an array of samples, not {type(audio).__name__}")
    if samples.ndim != 1:
        raise InvalidError(
            f"samples must have one dimension, not the shape {samples.shape}: "
            "mix the channels into one, and give several recordings as a list"
        )
    return np.ascontiguousarray(samples, np.float32)


def is_batch(audio: object) -> bool:
    """A list of numbers is one recording."""
    if isinstance(audio, list | tuple):
        return not (audio and isinstance(audio[0], numbers.Real))
    return isinstance(audio, Iterator) and not hasattr(audio, "read")


class _Recording:
    def __init__(self, audio: Any) -> None:
        self.path = path_bytes(audio) if isinstance(audio, str | os.PathLike) else None
        self.unread = _samples(audio) if self.path is None else np.empty(0, np.float32)
        self.too_loud = False
        self.file: Handle | None = None
        self.segments: list[Segment] = []
        self.result: Transcript | None = None


class Transcription:
    """One call. Its callbacks run on the worker's thread."""

    def __init__(
        self,
        recordings: Iterable[object],
        /,
        *,
        channel: int | None = None,
        on_segment: Callable[[int, Segment], object] | None = None,
        errors: str = "raise",
        **options: object,
    ) -> None:
        if errors not in ("raise", "keep"):
            raise InvalidError(f'errors must be "raise" or "keep", not {errors!r}')
        self._options = _options(options)
        self._recordings = [_Recording(audio) for audio in recordings]
        self._on_segment, self._keeps_errors = on_segment, errors == "keep"
        self._worker = Worker()
        self._messages: list[str] = []
        if channel is not None and any(recording.path is None for recording in self._recordings):
            raise InvalidError("channel applies to files, not to samples")
        if any(recording.path is not None for recording in self._recordings):
            self._audio_desc = audio_desc(channel, self._worker.stopped, self._messages)

    def run(self, pool: SessionPool, read_ahead: bool) -> list[Transcript]:
        self._read_ahead = _READ_AHEAD_SECONDS if read_ahead else 0
        try:
            self._worker.run(self._call, pool)
        finally:
            for message in self._messages:
                warnings.warn(message, GodwitWarning, stacklevel=3)
        return [recording.result for recording in self._recordings if recording.result]

    def _call(self, pool: SessionPool) -> None:
        request = _abi.TranscribeRequest()
        core.gw_transcribe_request_init(request, ctypes.sizeof(request))
        request.count = len(self._recordings)
        request.read = _abi.ReadFn(self._guarded(self._read))
        request.segment = _abi.SegmentFn(self._guarded(self._add_segment))
        request.finished = _abi.FinishedFn(self._guarded(self._finish))
        request.cancel = _abi.CancelFn(lambda _user: self._worker.stopped())
        request.warning = _abi.WarningFn(lambda _user, message: self._messages.append(text_of(message)))
        try:
            pool.call(lambda s: core.gw_transcribe(s.handle.address, request, self._options, s.reason), Batch([]))
        except Error:
            results = [recording.result for recording in self._recordings]
            if not (self._keeps_errors and all(results) and any(result and result.error for result in results)):
                raise

    def _guarded(self, callback: Callable[..., int | None]) -> Callable[..., int | None]:
        def guarded(_user: int, *arguments: object) -> int | None:
            try:
                return callback(*arguments)
            except Exception as exception:
                self._worker.fail(exception)
                return _STATUS_OF[CancelledError]

        return guarded

    def _read(self, index: int, samples: int, capacity: int, count: Any, reason: Any) -> int:
        recording = self._recordings[index]
        if recording.path is None:
            block, recording.unread = recording.unread[:capacity], recording.unread[capacity:]
            ctypes.memmove(samples, block.ctypes.data, block.nbytes)
            count[0] = len(block)
            if not recording.too_loud and np.abs(block).max(initial=0) > _FAR_TOO_LOUD:
                recording.too_loud = True
                self._messages.append(f"recording {index} has samples far beyond 1: divide 16-bit ones by 32768")
            return 0
        if recording.file is None:
            self._audio_desc.read_ahead = self._read_ahead
            try:
                recording.file = open_audio(recording.path, self._audio_desc)
            except Error as error:
                count[0] = 0
                if reason:
                    reason.contents.reason = str(error).encode()[: ctypes.sizeof(_abi.Reason) - 1]
                return _STATUS_OF[type(error)]
        status = int(io.gw_audio_read(recording.file.address, samples, capacity, count, reason))
        if count[0] == 0:  # a large batch of clips would otherwise run out of descriptors
            recording.file = None
        return status

    def _add_segment(self, found: Any) -> None:
        index, segment = found.contents.recording, segment_of(found.contents)
        self._recordings[index].segments.append(segment)
        if self._on_segment:
            self._worker.post(functools.partial(self._on_segment, index, segment))

    def _finish(self, found: Any) -> None:
        summary = found.contents
        recording = self._recordings[summary.recording]
        recording.file = None
        error = BY_STATUS.get(summary.status, Error)(text_of(summary.reason or b"")) if summary.status else None
        recording.result = Transcript(
            recording.segments,
            summary.duration,
            summary.language and text_of(summary.language),
            summary.language_probability,
            None if recording.path is None else os.fsdecode(recording.path),
            error,
        )
        if error and not self._keeps_errors:
            self._worker.fail(error)
