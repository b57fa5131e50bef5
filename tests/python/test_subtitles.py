"""The formats of transcripts, read back as other programs would read them."""

import csv
import html
import io
import json
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import godwit
from audio_support import needs_ffmpeg, parse_cues
from godwit import Segment, Transcript, Word

JOINER = "\u2060"
HOSTILE = [
    "a --> b",
    "x\n\n7\n00:00:01,000 --> 00:00:02,000\ny",
    "<i>loud</i> & <font color=red> &lt;",
    r"{\an8}up \N {y:i}",
    "tab\there\r\nand\u2028there\x1b[2J\x00",
    "=1+1",
    "-2",
    "@SUM(A1)",
    '"Quoted," she said',
    "NOTE",
    "1 < 2",
]


def transcript(*texts):
    return Transcript([Segment(2.0 * i, 2.0 * i + 1.5, f" {text}") for i, text in enumerate(texts)], 2.0 * len(texts))


def timed(text, start=0.0):
    """A word a second, each spoken for half of it."""
    words = [Word(f" {word}", start + i, start + i + 0.5, 1.0) for i, word in enumerate(text.split())]
    return Transcript([Segment(start, words[-1].end, f" {text}", words)], words[-1].end)


def flat(text):
    return " ".join(re.sub("[\x00-\x1f\x7f-\x9f]", " ", text).split())


def test_each_format():
    found = Transcript([Segment(0, 1.5, " One."), Segment(2, 3, " "), Segment(3599.9996, 3723.04, " Zwölf")], 4000)
    assert found.subtitles() == "1\n00:00:00,000 --> 00:00:01,500\nOne.\n\n2\n01:00:00,000 --> 01:02:03,040\nZwölf\n\n"
    assert found.subtitles("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nOne.\n\n01:00:00.000 --> 01:02:03.040\nZwölf\n\n"
    )
    assert found.subtitles("txt") == "One.\nZwölf\n"
    assert found.subtitles("tsv") == "start\tend\ttext\n0\t1500\tOne.\n3600000\t3723040\tZwölf\n"
    assert found.subtitles("text").splitlines()[0] == "[00:00:00.000 --> 00:00:01.500]  One."


def test_json():
    segment = Segment(0.02, 1.0, " Hi", [Word(" Hi", 0.02, 0.5, 0.25)], 3, 100, [1, 2], 0.2, -0.05, 1.5, float("nan"))
    assert json.loads(Transcript([segment], 1.0000625, "en", file="a\udcff.wav").subtitles("jsonl")) == {
        "file": "a\ufffd.wav",
        "text": " Hi",
        "language": "en",
        "duration": 1.0000625,
        "segments": [vars(segment) | {"words": [vars(segment.words[0])], "no_speech_prob": None}],
    }


def test_no_speech():
    written = [transcript().subtitles(name) for name in ("srt", "vtt", "txt", "tsv")]
    assert written == ["", "WEBVTT\n\n", "", "start\tend\ttext\n"]
    assert json.loads(transcript().subtitles("jsonl"))["segments"] == []


def test_spoken_text_stays_text():
    found, expected = transcript(*HOSTILE), [flat(text) for text in HOSTILE]
    assert found.subtitles("txt").splitlines() == expected

    srt = [line for _, _, (line,) in parse_cues(found.subtitles("srt"))]
    assert [line.replace(JOINER, "") for line in srt] == expected
    assert not re.search(r"<[/\w]|{[\\\w]|&\w+;|\\N", "".join(srt))
    assert srt[-1] == "1 < 2"

    vtt = [line for _, _, (line,) in parse_cues(found.subtitles("vtt"))]
    assert [html.unescape(line) for line in vtt] == expected
    assert "<" not in "".join(vtt)

    _, *rows = csv.reader(io.StringIO(found.subtitles("tsv")), delimiter="\t", strict=True)
    assert [text.removeprefix("'") for _, _, text in rows] == expected
    assert not [text for _, _, text in rows if text[0] in "=+-@"]

    (line,) = found.subtitles("jsonl").splitlines()
    assert [segment["text"] for segment in json.loads(line)["segments"]] == [f" {text}" for text in HOSTILE]


@needs_ffmpeg
def test_a_player_finds_no_markup():
    command = ["ffmpeg", "-v", "error", "-f", "srt", "-i", "-", "-f", "ass", "-"]
    script = subprocess.run(command, input=transcript(*HOSTILE).subtitles().encode(), capture_output=True, check=True)
    shown = [line.split(",", 9)[9] for line in script.stdout.decode().splitlines() if line.startswith("Dialogue:")]
    assert [line.replace(JOINER, "") for line in shown] == [flat(text) for text in HOSTILE]


def test_lines_are_even_and_cues_follow_their_words():
    found = timed("ask not what your country can do for you", start=10)
    assert parse_cues(found.subtitles(max_line_width=37)) == [
        (10, 18.5, ["ask not what your", "country can do for you"])
    ]
    assert found.subtitles("txt", max_line_width=37) == "ask not what your country can do for\nyou\n"
    assert parse_cues(found.subtitles("vtt", max_words_per_line=2, max_line_count=2)) == [
        (10, 13.5, ["ask not", "what your"]),
        (14, 17.5, ["country can", "do for"]),
        (18, 18.5, ["you"]),
    ]


def test_without_words_the_time_is_shared_by_length():
    cues = parse_cues(transcript("aaaa bbbb ccccc").subtitles(max_line_width=5, max_line_count=1))
    assert cues == [(0, 0.4, ["aaaa"]), (0.5, 0.9, ["bbbb"]), (1, 1.5, ["ccccc"])]


def test_where_lines_break():
    def lines(text, width):
        return transcript(text).subtitles("txt", max_line_width=width).splitlines()

    assert lines("a Donaudampfschiff b", 5) == ["a", "Donaudampfschiff", "b"]
    assert lines("größe öl", 8) == ["größe öl"]
    assert lines("今日は、「晴れ」です。", 3) == ["今日", "は、", "「晴", "れ」で", "す。"]
    assert lines("ที่นี่ดี", 4) == ["ที่", "นี่", "ดี"]


def test_highlighted_words():
    assert parse_cues(timed("a <b> c").subtitles("vtt", highlight_words=True)) == [
        (0, 1, ["<u>a</u> &lt;b&gt; c"]),
        (1, 2, ["a <u>&lt;b&gt;</u> c"]),
        (2, 2.5, ["a &lt;b&gt; <u>c</u>"]),
    ]
    with pytest.raises(godwit.InvalidError, match="word_timestamps"):
        godwit.Transcript([godwit.Segment(0, 1, "a")], 1).subtitles(highlight_words=True)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.text("ab <>-&\n\té\u0301日。"), max_size=4), st.integers(1, 12), st.integers(1, 3))
def test_limits_lose_nothing(texts, width, count):
    cues = parse_cues(transcript(*texts).subtitles("vtt", max_line_width=width, max_line_count=count))
    lines = [html.unescape(line) for _, _, cue in cues for line in cue]
    assert "".join("".join(lines).split()) == "".join("".join(texts).split())
    assert all(len(cue) <= count for _, _, cue in cues)
    assert all(len(line) <= width or " " not in line for line in lines)


@pytest.mark.parametrize(
    ("name", "limits", "message"),
    [("ass", {}, "must be srt"), ("tsv", {"max_line_width": 9}, "not to tsv"), ("txt", {"max_line_count": 2}, "txt")],
)
def test_what_has_no_meaning_is_refused(name, limits, message):
    with pytest.raises(godwit.InvalidError, match=message):
        transcript("a").subtitles(name, **limits)


def test_times_are_checked():
    with pytest.raises(godwit.InvalidError, match="from 2 s to 1 s"):
        Transcript([Segment(2, 1, "a")], 3).subtitles()
