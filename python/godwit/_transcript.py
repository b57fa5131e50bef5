"""The results of transcription, and their subtitles."""

import ctypes
import os
from dataclasses import dataclass, field

from . import _abi
from ._errors import Error, InvalidError
from ._inputs import c_string, positive, utf8
from ._library import Handle, call, core

_NUMBERS = ("id", "seek", "start", "end", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")


@dataclass(frozen=True)
class Word:
    """`word` keeps its leading space. Times are in seconds."""

    word: str
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """Times are in seconds, and `words` is empty without word_timestamps. The rest are as in OpenAI's result."""

    start: float
    end: float
    text: str
    words: list[Word] = field(default_factory=list)
    id: int = 0
    seek: int = 0
    tokens: list[int] = field(default_factory=list, repr=False)
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


@dataclass(frozen=True)
class Transcript:
    """One recording. `language` is None if none was given and there was no sound to tell it by."""

    segments: list[Segment]
    duration: float
    language: str | None = None
    language_probability: float = 1.0
    file: str | None = None
    error: Error | None = None

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def subtitles(
        self,
        format: str = "srt",
        *,
        max_line_width: int | None = None,
        max_line_count: int | None = None,
        max_words_per_line: int | None = None,
        highlight_words: bool = False,
    ) -> str:
        """What the command writes as "srt", "vtt", "txt", "tsv", "jsonl" or "text"."""
        desc = _abi.SubtitlesDesc()
        core.gw_subtitles_desc_init(desc, ctypes.sizeof(desc))
        desc.format = c_string(format, "format")
        desc.file = None if self.file is None else os.fsencode(self.file)
        desc.max_line_width = positive(max_line_width, "max_line_width")
        desc.max_line_count = positive(max_line_count, "max_line_count")
        desc.max_words_per_line = positive(max_words_per_line, "max_words_per_line")
        desc.highlight_words = bool(highlight_words)
        writer = Handle(core.gw_subtitles_create, core.gw_subtitles_destroy, desc)
        if highlight_words and self.segments and not any(segment.words for segment in self.segments):
            raise InvalidError("highlight_words needs a transcript made with word_timestamps=True")
        for segment in self.segments:
            call(core.gw_subtitles_add, writer.address, _c_segment(segment))
        summary = _abi.RecordingSummary(size=ctypes.sizeof(_abi.RecordingSummary), duration=self.duration)
        summary.language = None if self.language is None else c_string(self.language, "language")
        summary.reason = None if self.error is None else c_string(str(self.error), "error")
        call(core.gw_subtitles_finish, writer.address, summary)
        return str(core.gw_subtitles_take(writer.address, None).decode())


def _c_text(text: str) -> tuple[object, int]:
    encoded = utf8(text, "text")
    return ctypes.create_string_buffer(encoded), len(encoded)


def _c_segment(segment: Segment) -> _abi.Segment:
    made = _abi.Segment(size=ctypes.sizeof(_abi.Segment), **{name: getattr(segment, name) for name in _NUMBERS})
    made.text, made.text_size = _c_text(segment.text)
    made.token_count, made.word_count = len(segment.tokens), len(segment.words)
    made.tokens = (ctypes.c_int32 * made.token_count)(*segment.tokens)
    words = (_abi.Word(*_c_text(word.word), word.start, word.end, word.probability) for word in segment.words)
    made.words = (_abi.Word * made.word_count)(*words)
    return made


def segment_of(found: _abi.Segment) -> Segment:
    words = found.words[: found.word_count]
    return Segment(
        text=found.text[: found.text_size].decode(),
        words=[Word(word.text[: word.text_size].decode(), word.start, word.end, word.probability) for word in words],
        tokens=found.tokens[: found.token_count],
        **{name: getattr(found, name) for name in _NUMBERS},
    )
