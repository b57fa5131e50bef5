"""What Model.transcribe() takes and gives, on a small random Whisper."""

import io
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import godwit
from audio_support import write_wav
from command_support import write_bert
from speech import noise

QUICK = {"language": "en", "temperature": 0, "sample_len": 24, "logprob_threshold": None}


@pytest.fixture(scope="module")
def model(random_whisper, device):
    with godwit.load(random_whisper, device=device, dtype="fp32") as loaded:
        yield loaded


def test_paths_samples_and_lists(model, tmp_path):
    samples = noise(35)
    path = write_wav(tmp_path / "a.wav", samples, form="f32")
    expected = model.transcribe(samples, **QUICK)
    assert (expected.duration, expected.language, expected.file) == (35, "en", None)
    assert expected.text == "".join(segment.text for segment in expected.segments) != ""
    for audio in (path, samples.astype(np.float64), np.repeat(samples, 2)[::2]):
        assert model.transcribe(audio, **QUICK).segments == expected.segments
    found = model.transcribe(iter([str(path), samples[:0], samples]), **QUICK)
    assert [(each.file, each.text) for each in found] == [(str(path), expected.text), (None, ""), (None, expected.text)]
    assert model.transcribe([]) == []


def test_a_file_that_fails(model, tmp_path):
    audio = [tmp_path / "absent.wav", noise(5)]
    with pytest.raises(godwit.FileError, match=r"absent\.wav: No such file"):
        model.transcribe(audio, **QUICK)
    failed, sound = model.transcribe(audio, errors="keep", **QUICK)
    assert isinstance(failed.error, godwit.FileError)
    assert (sound.error, sound.duration) == (None, 5)


def test_clips_are_closed_once_they_are_read(model, tmp_path):
    path, held = write_wav(tmp_path / "a.wav", noise(5)), []

    def clips_open(*_):
        held.extend(link for link in Path("/proc/self/fd").iterdir() if link.exists() and link.samefile(path))

    assert model.transcribe([path] * 4, batch_size=4, on_segment=clips_open, **QUICK)[0].segments
    assert not held


def test_warnings_point_at_the_caller(model, tmp_path):
    path = write_wav(tmp_path / "a.wav", np.stack([noise(1), -noise(1)], axis=1))
    with pytest.warns(godwit.GodwitWarning, match="cancel") as caught:
        model.transcribe(path, **QUICK)
    assert caught[0].filename == __file__


def test_whole_numbers_as_floats_get_a_warning(model, tmp_path):
    samples = noise(5) * 32768
    for audio, message in [(samples, "divide"), (write_wav(tmp_path / "a.wav", samples, form="f32"), "a.wav: .*scale")]:
        with pytest.warns(godwit.GodwitWarning, match=message) as caught:
            model.transcribe(audio, **QUICK)
        assert len(caught) == 1


def test_segments_come_to_the_calling_thread(model):
    seen = []
    found = model.transcribe(noise(40), on_segment=lambda *all: seen.append((*all, threading.get_ident())), **QUICK)
    assert seen == [(0, segment, threading.get_ident()) for segment in found.segments] != []
    with pytest.raises(ZeroDivisionError):
        model.transcribe(noise(40), on_segment=lambda *_: 1 / 0, **QUICK)


def test_ctrl_c_stops_it_and_the_model_still_works(model):
    seen = []

    def interrupt(_index, segment):
        seen.append(segment)
        os.kill(os.getpid(), signal.SIGINT)

    threads = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        model.transcribe([noise(60)] * 100_000, on_segment=interrupt, **QUICK)
    assert threading.active_count() == threads
    assert model.transcribe(noise(60), **QUICK).segments[0].text == seen[0].text


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (np.zeros(9, np.int16), {}, "divide 16-bit ones by 32768"),
        (np.zeros((9, 2)), {}, "one dimension"),
        (b"RIFF", {}, "a path or an array"),
        (io.BytesIO(), {}, "a path or an array"),
        (None, {}, "a path or an array"),
        (np.zeros(9), {"channel": 0}, "applies to files"),
        (np.zeros(9), {"beamsize": 5}, "did you mean beam_size"),
        (np.zeros(9), {"fp16": False}, "dtype"),
        (np.zeros(9), {"beam_size": 2.5}, "an integer"),
        (np.zeros(9), {"temperature": "warm"}, "numbers"),
        (np.zeros(9), {"word_timestamps": "no"}, "True or False"),
        (np.zeros(9), {"language": "Elvish", "errors": "keep"}, "Elvish"),
    ],
)
def test_wrong_arguments(model, audio, options, message):
    with pytest.raises(godwit.InvalidError, match=message):
        model.transcribe(audio, **options)


def test_a_model_of_text(tmp_path):
    with pytest.raises(godwit.Error, match="Whisper"):
        godwit.load(write_bert(tmp_path)).transcribe(noise(1))
