"""Calls gw_transcribe() as a C program does. As a script: FOLDER MINUTES SPLIT prints the peak memory in kilobytes."""

import collections
import contextlib
import ctypes
import itertools
import re
import sys
from pathlib import Path

import numpy as np

from godwit import _abi
from godwit._library import core

BAD_FILE = 3
ProgressFn = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_double)


class Call:
    """Each source yields blocks of at most a second."""

    def __init__(self, sources, cancel=lambda: False):
        self.sources, self.cancel = sources, cancel
        self.opened, self.ends, self.most_open = set(), {}, 0
        self.segments, self.progress = collections.defaultdict(list), collections.defaultdict(list)

    @staticmethod
    @contextlib.contextmanager
    def session(folder):
        model, session, desc = ctypes.c_void_p(), ctypes.c_void_p(), _abi.ModelDesc()
        core.gw_model_desc_init(desc, ctypes.sizeof(desc))
        desc.device = b"cpu"
        assert core.gw_model_open(str(folder).encode(), desc, ctypes.byref(model), None) == 0
        assert core.gw_session_create(model, None, ctypes.byref(session), None) == 0
        yield session
        core.gw_session_destroy(session)
        core.gw_model_close(model)

    @staticmethod
    def options(given):
        options = _abi.TranscribeOptions()
        core.gw_transcribe_options_init(options, ctypes.sizeof(options))
        for name, value in ({"temperature_count": 1} | given).items():
            setattr(options, name, value)
        return options

    def run(self, folder, **options):
        """The status and reason."""
        progress = ProgressFn(lambda _, index, seconds: self.progress[index].append(seconds))
        request = _abi.TranscribeRequest(size=ctypes.sizeof(_abi.TranscribeRequest), count=len(self.sources))
        request.read, request.segment = _abi.ReadFn(self._read), _abi.SegmentFn(self._segment)
        request.finished, request.cancel = _abi.FinishedFn(self._finished), _abi.CancelFn(lambda _: self.cancel())
        request.progress = ctypes.cast(progress, dict(request._fields_)["progress"])
        reason = _abi.Reason()
        with self.session(folder) as session:
            return core.gw_transcribe(session, request, self.options(options), reason), reason.reason.decode()

    def _read(self, _, index, samples, capacity, count, reason):
        self.opened.add(index)
        self.most_open = max(self.most_open, len(self.opened) - len(self.ends))
        try:
            block = next(self.sources[index], np.empty(0))[:capacity]
        except OSError as error:
            reason[0].reason = str(error).encode()
            return BAD_FILE
        ctypes.memmove(samples, block.ctypes.data, block.nbytes)
        count[0] = len(block)
        return 0

    def _segment(self, _, segment):
        self.segments[segment[0].recording].append(segment[0].text[: segment[0].text_size])

    def _finished(self, _, summary):
        end = (summary[0].duration, summary[0].reason and summary[0].reason.decode())
        self.ends[summary[0].recording] = "twice" if summary[0].recording in self.ends else end


if __name__ == "__main__":
    folder, minutes, split = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    second = np.random.default_rng(0).uniform(-0.5, 0.5, 16000).astype(np.float32)
    call = Call([itertools.repeat(second, 60 * minutes)])
    assert call.run(folder, without_timestamps=1, sample_len=2, split_at_pauses=split)[0] == 0
    assert call.ends == {0: (60 * minutes, None)} and len(call.segments[0]) >= 2 * minutes
    print(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
