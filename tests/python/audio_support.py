"""Writes audio files, and reads subtitles back."""

import re
import shutil
import struct
import subprocess

import numpy as np
import pytest

RATE = 16000
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not on PATH")


def tone(seconds, rate=RATE, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def wav_bytes(samples, rate=RATE, form="s16", extensible=False, data_size=None):
    """`samples` is [frames] or [frames, channels]. `data_size` is what the header claims."""
    samples = np.asarray(samples, np.float64)
    channels, width = samples.shape[1] if samples.ndim == 2 else 1, int(form[1:]) // 8
    if form[0] == "f":
        data = samples.astype(f"<f{width}").tobytes()
    else:
        whole = np.round(samples * 2 ** (8 * width - 1)).astype("<i8").ravel() + (128 if form == "u8" else 0)
        data = whole.view(np.uint8).reshape(-1, 8)[:, :width].tobytes()
    tag, frame = 3 if form[0] == "f" else 1, channels * width
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else tag, channels, rate, rate * frame, frame, 8 * width)
    if extensible:
        header += struct.pack("<HHII", 22, 8 * width, 0, tag) + bytes.fromhex("00001000800000aa00389b71")
    size = len(data) if data_size is None else data_size
    chunks = b"WAVEfmt " + struct.pack("<I", len(header)) + header + b"data" + struct.pack("<I", size)
    return b"RIFF" + struct.pack("<I", min(len(chunks) + size, 2**32 - 1)) + chunks + data


def write_wav(path, samples, *arguments, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(wav_bytes(samples, *arguments, **options))
    return path


def encode(samples, folder, outputs, rate=RATE):
    """One run of ffmpeg writes every file; `outputs` maps their names to their flags."""
    targets = [word for name, flags in outputs.items() for word in (*flags.split(), folder / name)]
    subprocess.run(["ffmpeg", "-v", "error", "-i", "-", *targets], input=wav_bytes(samples, rate), check=True)


def parse_cues(text):
    """Strictly, SubRip or WebVTT: a list of (start, end, lines)."""
    is_vtt = text.startswith("WEBVTT\n\n")
    *blocks, rest = text.removeprefix("WEBVTT\n\n").split("\n\n")
    assert rest == ""
    clock = r"(\d\d):([0-5]\d):([0-5]\d)" + (r"\." if is_vtt else ",") + r"(\d\d\d)"
    cues = []
    for number, block in enumerate(blocks, 1):
        lines = block.splitlines()
        assert is_vtt or lines.pop(0) == str(number)
        parts = np.array(re.fullmatch(f"{clock} --> {clock}", lines.pop(0)).groups(), int).reshape(2, 4)
        start, end = parts @ [3600000, 60000, 1000, 1] / 1000
        assert (cues[-1][1] if cues else 0) <= start < end
        assert lines and all(line.strip() and "-->" not in line for line in lines)
        cues.append((start, end, lines))
    return cues
