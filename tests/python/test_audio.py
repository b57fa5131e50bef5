"""Audio files and pipes, as people save them."""

import contextlib
import csv
import ctypes
import os
import shutil
import signal
import subprocess
import threading
import warnings

import numpy as np
import pytest

import godwit
from audio_support import RATE, encode, needs_ffmpeg, tone, wav_bytes, write_wav
from godwit import _audio, _library

SECONDS = 12
ENCODINGS = {
    "a.flac": "",
    "a.ogg": "-q:a 10",
    "a.opus": "",
    "a.mp3": "-b:a 64k",
    "a.m4a": "-b:a 128k",
    "a.webm": "",
    "a.aiff": "",
    "a.au": "",
    "a.w64": "",
    "rf64.wav": "-rf64 always",
    "no-index.mp3": "-q:a 4 -write_xing 0",
}


def assert_close(found, expected, tolerance):
    """A resampler rings at the ends."""
    assert len(found) == len(expected)
    assert np.abs(found - expected)[800:-800].max() <= tolerance


@pytest.fixture(autouse=True)
def no_other_warnings():
    warnings.simplefilter("error", godwit.GodwitWarning)


@pytest.fixture(scope="module")
def sound():
    """It starts with noise, whose high bit rate misleads a guess at the length."""
    noise = np.convolve(np.random.default_rng(0).normal(0, 0.1, SECONDS * RATE), np.ones(4) / 4, "same")
    return np.where(np.arange(SECONDS * RATE) < RATE, noise, tone(SECONDS))


@pytest.fixture(scope="module")
def encoded(sound, tmp_path_factory):
    if not shutil.which("ffmpeg"):
        pytest.skip("ffmpeg is not on PATH")
    folder = tmp_path_factory.mktemp("encoded")
    encode(sound, folder, ENCODINGS)
    return folder


@pytest.fixture
def no_ffmpeg(monkeypatch, tmp_path):
    return lambda: monkeypatch.setenv("PATH", str(tmp_path))


def read_pipe(path):
    with subprocess.Popen(["/bin/cat", path], stdout=subprocess.PIPE) as writer:
        return godwit.read_audio(f"/dev/fd/{writer.stdout.fileno()}")


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize("form", ["u8", "s16", "s24", "s32", "f32", "f64"])
def test_depths(tmp_path, form, extensible):
    found = godwit.read_audio(write_wav(tmp_path / "a.wav", tone(1), form=form, extensible=extensible))
    np.testing.assert_allclose(found, tone(1), rtol=0, atol=max(2.0 ** -int(form[1:]), 1e-7))


@pytest.mark.parametrize("rate", [1234, 8000, 11025, 22050, 44100, 48000, 192000])
def test_rates(tmp_path, rate):
    path = write_wav(tmp_path / "a.wav", tone(2, rate, 100), rate, "f32")
    assert_close(godwit.read_audio(path), tone(2, RATE, 100), 1e-3)
    np.testing.assert_array_equal(godwit.read_audio(path, sample_rate=rate), tone(2, rate, 100))


def test_what_the_rate_cannot_hold_is_removed(tmp_path):
    path = write_wav(tmp_path / "a.wav", tone(1, 48000, 9000), 48000, "f32")
    assert_close(godwit.read_audio(path), np.zeros(RATE), 1e-4)


def test_channels(tmp_path):
    channels = np.stack([tone(1, hertz=100 * (i + 1)) for i in range(6)], axis=1)
    path = write_wav(tmp_path / "a.wav", channels, form="f32")
    np.testing.assert_allclose(godwit.read_audio(path), channels.mean(axis=1), atol=1e-6)
    for channel in (0, 5):
        np.testing.assert_array_equal(godwit.read_audio(path, channel=channel), channels[:, channel])
    with pytest.raises(godwit.InvalidError, match="no channel 6: it has 6"):
        godwit.read_audio(path, channel=6)


def test_cancelling_channels_keep_their_sound(tmp_path):
    path = write_wav(tmp_path / "a.wav", np.stack([tone(3), -tone(3)], axis=1), form="f32")
    with pytest.warns(godwit.GodwitWarning, match="a.wav: .*cancel.*--channel") as caught:
        np.testing.assert_array_equal(godwit.read_audio(path), tone(3))
    assert len(caught) == 1
    np.testing.assert_array_equal(godwit.read_audio(path, channel=1), -tone(3))


@pytest.mark.parametrize("rate", [RATE, 44100])
def test_no_samples(tmp_path, rate):
    assert len(godwit.read_audio(write_wav(tmp_path / "a.wav", [], rate))) == 0


@needs_ffmpeg
@pytest.mark.parametrize("data_size", [0, 1000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_header_that_was_never_completed(tmp_path, data_size):
    path = write_wav(tmp_path / "a.wav", tone(1), data_size=data_size)
    assert_close(godwit.read_audio(path), tone(1), 1e-4)


@pytest.mark.parametrize("tag", [b"LIST\x10\x27\0\0", b"ID3\3\0\0\0\0"])
def test_a_long_tag_is_not_sound(tmp_path, tag):
    (tmp_path / "a.wav").write_bytes(wav_bytes(tone(1)) + tag + bytes(10000))
    assert_close(godwit.read_audio(tmp_path / "a.wav"), tone(1), 1e-4)


def test_a_flac_header_that_understates_the_length(encoded, tmp_path):
    command = ["ffmpeg", "-v", "error", "-stream_loop", "1", "-i", encoded / "a.flac", "-c", "copy"]
    subprocess.run([*command, tmp_path / "a.flac"], check=True)
    assert len(godwit.read_audio(tmp_path / "a.flac")) / RATE == pytest.approx(2 * SECONDS, abs=0.3)


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.opus", "a.mp3", "a.m4a", "a.webm", "a.aiff"])
def test_containers(encoded, sound, name):
    """Lossy codecs pad the end, but must not shift the start."""
    found = godwit.read_audio(encoded / name)
    assert len(sound) <= len(found) < len(sound) + 0.1 * RATE
    assert np.corrcoef(found[: len(sound)], sound)[0, 1] > 0.98


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.webm"])
def test_pipes(encoded, name):
    expected = godwit.read_audio(encoded / name)
    found = read_pipe(encoded / name)
    assert len(expected) <= len(found) < len(expected) + 0.1 * RATE
    assert_close(found[: len(expected)], expected, 1e-3)


@pytest.mark.parametrize("name", ["a.opus", "no-index.mp3"])
def test_reading_ahead_changes_nothing(encoded, name):
    """The ring is far smaller than the file, and no multiple of a read."""
    desc = _audio.audio_desc(None, lambda: False, [])
    desc.read_ahead = 0.123
    audio, abandoned = (_audio.open_audio(bytes(encoded / name), desc) for _ in range(2))
    block, count, found = (ctypes.c_float * 777)(), ctypes.c_size_t(1), []
    while count.value:
        _library.call(_library.io.gw_audio_read, audio.address, block, len(block), count)
        found += block[: count.value]
    del abandoned
    np.testing.assert_array_equal(found, godwit.read_audio(encoded / name))


def test_a_container_that_cannot_be_streamed(encoded):
    with pytest.raises(godwit.FileError, match="give the file's name"):
        read_pipe(encoded / "a.m4a")


def test_without_ffmpeg(encoded, no_ffmpeg, tmp_path):
    no_ffmpeg()
    assert len(godwit.read_audio(encoded / "a.mp3")) == SECONDS * RATE
    assert_close(read_pipe(write_wav(tmp_path / "a.wav", tone(1), data_size=0xFFFFFFFF)), tone(1), 1e-4)
    for read, name in [(godwit.read_audio, "a.m4a"), (read_pipe, "a.webm")]:
        with pytest.raises(godwit.UnsupportedError, match="install ffmpeg"):
            read(encoded / name)


def test_an_mp3_file_that_does_not_know_its_length(encoded, no_ffmpeg):
    assert len(godwit.read_audio(encoded / "no-index.mp3")) / RATE == pytest.approx(SECONDS, abs=0.2)
    no_ffmpeg()
    with pytest.warns(godwit.GodwitWarning, match="only the first .* install ffmpeg"):
        godwit.read_audio(encoded / "no-index.mp3")


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg", "a.opus"])
def test_files_that_were_joined(encoded, tmp_path, name):
    warnings.filterwarnings("ignore", ".*damaged")  # ffmpeg may stumble at the seam
    (tmp_path / name).write_bytes((encoded / name).read_bytes() * 2)
    assert len(godwit.read_audio(tmp_path / name)) / RATE == pytest.approx(2 * SECONDS, abs=0.3)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.webm", "a.aiff", "a.au", "a.w64", "rf64.wav"])
def test_a_file_that_is_cut_short(encoded, sound, tmp_path, name):
    whole = wav_bytes(sound) if name == "a.wav" else (encoded / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: len(whole) // 2])
    with pytest.warns(godwit.GodwitWarning, match="cut short"):
        found = godwit.read_audio(tmp_path / name)
    assert 2 * RATE < len(found) < len(sound)
    assert np.corrcoef(found, sound[: len(found)])[0, 1] > 0.98


@pytest.mark.parametrize("name", ["a.wav", "a.aiff"])
def test_a_second_file_that_is_not_read(encoded, sound, tmp_path, name):
    (tmp_path / name).write_bytes(2 * (wav_bytes(sound) if name == "a.wav" else (encoded / name).read_bytes()))
    with pytest.warns(godwit.GodwitWarning, match="second file after 12.0 s"):
        assert len(godwit.read_audio(tmp_path / name)) == len(sound)


def write_video(path, sound, times):
    """`times` is an expression for when each 0.1 s of sound is played."""
    inputs = ["-i", "-", "-f", "lavfi", "-i", "color=s=16x16:r=1:d=1"]
    track = ["-af", f"asetnsamples={RATE // 10},asetpts='({times})/TB'", "-c:a", "pcm_s16le", "-c:v", "ffv1"]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, *track, path], input=wav_bytes(sound), check=True)
    return path


@needs_ffmpeg
@pytest.mark.parametrize(
    ("times", "gaps"),
    [
        ("T", {}),
        ("T+9.5", {0: 9.5}),
        ("T+20*gte(T,5)", {5: 20}),
        ("T+0.5*floor(T+0.01)+3", {0: 3} | dict.fromkeys(range(1, SECONDS), 0.5)),
        ("T+0.1*gte(T,5)", {}),
    ],
)
def test_silence_fills_the_gaps_in_a_track(sound, tmp_path, times, gaps):
    places = np.repeat(np.array(list(gaps), int) * RATE, [int(seconds * RATE) for seconds in gaps.values()])
    assert_close(godwit.read_audio(write_video(tmp_path / "a.mkv", sound, times)), np.insert(sound, places, 0), 1e-4)


@needs_ffmpeg
def test_a_jump_of_more_than_a_day_is_left_out(sound, tmp_path):
    with pytest.warns(godwit.GodwitWarning, match="jump by 90000.0 s"):
        assert_close(godwit.read_audio(write_video(tmp_path / "a.mkv", sound, "T+90000*gte(T,5)")), sound, 1e-4)


def test_a_stray_time_gets_a_warning(encoded, tmp_path):
    stray = ["-c", "copy", "-bsf:a", "setts=pts='PTS+2000*eq(N,50)':dts=DTS"]
    subprocess.run(["ffmpeg", "-v", "error", "-i", encoded / "a.webm", *stray, tmp_path / "a.mkv"], check=True)
    with pytest.warns(godwit.GodwitWarning, match="jump by 2.0 s and back"):
        godwit.read_audio(tmp_path / "a.mkv")


@needs_ffmpeg
def test_times_that_ffmpeg_infers_make_no_gaps(sound, tmp_path):
    encode(sound, tmp_path, {"a.avi": "-c:a libvorbis"}, rate=44100)
    assert len(godwit.read_audio(tmp_path / "a.avi", sample_rate=44100)) == pytest.approx(len(sound), abs=4410)


@needs_ffmpeg
@pytest.mark.parametrize("container", ["aac", "ts"])
def test_a_change_of_channels_is_no_gap(sound, tmp_path, container):
    parts = {f"mono.{container}": "-c:a aac", f"stereo.{container}": f"-c:a aac -ac 2 -output_ts_offset {SECONDS}"}
    encode(sound, tmp_path, parts)
    (tmp_path / "joined").write_bytes(b"".join((tmp_path / name).read_bytes() for name in parts))
    assert len(godwit.read_audio(tmp_path / "joined")) / RATE == pytest.approx(2 * SECONDS, abs=0.3)


def test_sound_after_damage_survives(encoded, sound, tmp_path):
    data = bytearray((encoded / "a.flac").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = bytes(200)
    (tmp_path / "a.flac").write_bytes(data)
    with pytest.warns(godwit.GodwitWarning, match="damaged"):
        assert len(godwit.read_audio(tmp_path / "a.flac")) > len(sound) - RATE


@pytest.mark.parametrize("name", [b"-i $(x); 'y' %d\n\xff.mp3", b"concat:a|b"])
def test_any_name(encoded, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(encoded / "a.m4a", os.fsdecode(name))
    assert len(godwit.read_audio(os.fsdecode(name))) >= SECONDS * RATE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (wav_bytes([0, 0.5, np.nan], form="f32"), "NaN"),
        pytest.param(b"<html>Not found</html>", "is not audio", marks=needs_ffmpeg),
        pytest.param("notes\r\n".encode("utf-16") * 500, "is not audio", marks=needs_ffmpeg),
        pytest.param(b"P6\n1 1\n255\nabc" * 9, "no audio track", marks=needs_ffmpeg),
    ],
    ids=["empty", "lfs", "nan", "html", "utf-16", "picture"],
)
def test_what_is_not_audio(tmp_path, content, message):
    (tmp_path / "a.mp3").write_bytes(content)
    with pytest.raises(godwit.FileError, match=f"a.mp3: .*{message}"):
        godwit.read_audio(tmp_path / "a.mp3")


@needs_ffmpeg
@pytest.mark.parametrize(
    "playlist",
    ["#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nfile:{}\n#EXT-X-ENDLIST\n", "ffconcat version 1.0\nfile null\n"],
)
def test_a_playlist_does_not_reach_other_files(encoded, tmp_path, playlist):
    (tmp_path / "upload.wav").write_text(playlist.format(encoded / "a.mp3"))
    with pytest.raises(godwit.FileError, match="a playlist is never followed"):
        godwit.read_audio(tmp_path / "upload.wav")


def test_what_is_not_a_file(tmp_path):
    for path, message in [(tmp_path, "folder"), (tmp_path / "a", "No such file"), ("scheme://a", "only local files")]:
        with pytest.raises(godwit.FileError, match=message):
            godwit.read_audio(path)


@needs_ffmpeg
def test_ctrl_c_ends_the_wait_for_a_pipe():
    reader, writer = os.pipe()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        godwit.read_audio(f"/dev/fd/{reader}")
    os.close(reader)
    with contextlib.closing(open(writer, "wb", 0)) as pipe, pytest.raises(BrokenPipeError):
        pipe.write(b"ffmpeg is gone")


@needs_ffmpeg
def test_the_public_forms(shared_data):
    with (shared_data / "audio_forms" / "forms.tsv").open() as table:
        rows = list(csv.DictReader(table, delimiter="\t"))
    assert len(rows) > 20
    for row in rows:
        path, exact = shared_data / "audio_forms" / row["file"], "pcm" in row["what"]
        seconds = len(godwit.read_audio(path)) / RATE
        # The table's figure for raw AAC is a guess from the bit rate.
        expected = 9.03 if path.suffix == ".aac" else float(row["seconds"])
        assert seconds == pytest.approx(expected, abs=1 / RATE if exact else 0.05), path
        if exact:
            last = int(row["channels"]) - 1
            twin = path.with_name(path.name.replace("-be-", "-le-"))  # ffmpeg 5 misreads big-endian WAV
            command = ["ffmpeg", "-v", "error", "-i", twin, "-f", "f32le", "-"]
            frames = np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, "<f4")
            found = godwit.read_audio(path, channel=last, sample_rate=int(row["sample_rate"]))
            np.testing.assert_allclose(found, frames[last :: last + 1], atol=1e-6, err_msg=str(path))
