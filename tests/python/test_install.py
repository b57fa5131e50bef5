"""What users link and install: the libraries' symbols, `make install`, the examples and the wheel."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import godwit

ROOT = Path(__file__).resolve().parents[2]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A bird flies south.", "The godwit migrates."]


def run(*command, **environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def declared(headers):
    return {name for path in headers for name in re.findall(r"^GW_API [^(]*\b(\w+)\(", path.read_text(), re.MULTILINE)}


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    path = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", build_dir, "--prefix", path)
    return path


@pytest.fixture(scope="module")
def similarity(checkpoint):
    with godwit.load(checkpoint(MODEL)) as model:
        first, second = model.embed(TEXTS)
    return pytest.approx(first @ second, abs=1e-4)  # the example prints four places


def test_the_libraries_export_their_headers_and_nothing_else(build_dir):
    headers = set((ROOT / "include" / "godwit").iterdir())
    io_headers = {ROOT / "include" / "godwit" / name for name in ("hub.h", "audio.h")}
    for library, own_headers in (("libgodwit.so", headers - io_headers), ("libgodwit-io.so", io_headers)):
        exported = run("nm", "--dynamic", "--defined-only", "--just-symbols", build_dir / library).split()
        assert set(exported) == declared(own_headers)


def test_the_core_needs_neither_cuda_nor_cxx_nor_curl(build_dir):
    needed = re.findall(r"NEEDED +(\S+)", run("objdump", "--private-headers", build_dir / "libgodwit.so"))
    assert "libc.so.6" in needed
    assert not [name for name in needed if re.search(r"cuda|stdc\+\+|curl", name)]


@pytest.mark.parametrize("language", [("cc", "-xc", "-std=c11"), ("c++", "-xc++", "-std=c++11")])
def test_each_header_compiles_alone(prefix, language):
    headers = sorted((prefix / "include" / "godwit").iterdir())
    assert headers
    run(*language, "-Wall", "-Wextra", "-Werror", "-pedantic", "-fsyntax-only", f"-I{prefix / 'include'}", *headers)


def test_versions_agree(prefix):
    (pc_file,) = prefix.rglob("godwit.pc")
    assert run("pkg-config", "--modversion", pc_file).strip() == godwit.__version__
    assert godwit.__version__ in run(prefix / "bin" / "godwit", "--version")


def test_the_c_example_through_pkg_config(prefix, checkpoint, similarity, tmp_path):
    (pc_file,) = prefix.rglob("godwit.pc")
    flags = run("pkg-config", "--cflags", "--libs", "godwit", "godwit-io", PKG_CONFIG_PATH=str(pc_file.parent))
    run("cc", ROOT / "examples" / "similarity.c", *flags.split(), "-lm", "-o", tmp_path / "similarity")
    printed = run(tmp_path / "similarity", checkpoint(MODEL), *TEXTS, LD_LIBRARY_PATH=str(pc_file.parents[1]))
    assert float(printed) == similarity


def test_the_c_example_through_cmake(prefix, checkpoint, similarity, tmp_path):
    run("cmake", "-S", ROOT / "examples", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert float(run(tmp_path / "similarity", checkpoint(MODEL), *TEXTS)) == similarity


def test_the_gemm_example(prefix, tmp_path):
    run("cmake", "-S", ROOT / "examples", "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path, "--target", "gemm")
    runs = re.findall(r"m +(\d+): \w+.* tuned at [\d.]+ us; error ([\d.]+)%", run(tmp_path / "gemm"))
    assert [int(m) for m, _ in runs] == [1, 5, 16]
    assert all(0.5 < float(error) < 5 for _, error in runs)  # e4m3 has three bits of mantissa


def test_the_subtitles_example(prefix, checkpoint, shared_data, tmp_path):
    (pc_file,) = prefix.rglob("godwit.pc")
    flags = run("pkg-config", "--cflags", "--libs", "godwit", "godwit-io", PKG_CONFIG_PATH=str(pc_file.parent))
    run("cc", ROOT / "examples" / "subtitles.c", *flags.split(), "-o", tmp_path / "subtitles")
    arguments = checkpoint("openai/whisper-tiny"), shared_data / "audio" / "misc" / "jfk.flac"
    printed = run(tmp_path / "subtitles", *arguments, LD_LIBRARY_PATH=str(pc_file.parents[1]))
    assert printed.startswith("1\n00:00:00,")
    assert "ask not what your country" in printed


def test_the_demo_finds_the_answer(checkpoint):
    if not checkpoint(MODEL).match("snapshots/*"):
        pytest.skip("the demo loads its model by name, and the hub's cache lacks it")
    demo = ROOT / "examples" / "semantic_search.py"
    printed = run(sys.executable, demo, "What causes tides?", PYTHONPATH=str(ROOT / "python"))
    assert "Moon's gravity" in printed.splitlines()[-2]


@pytest.mark.full
def test_pip_install(checkpoint, similarity, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path)
    run(tmp_path / "bin" / "pip", "install", ROOT, SKBUILD_CMAKE_DEFINE="GODWIT_CUDA=OFF")
    assert len(list(tmp_path.glob("lib/*/site-packages/godwit/py.typed"))) == 1
    assert godwit.__version__ in run(tmp_path / "bin" / "godwit", "--version")
    program = f"import godwit; a, b = godwit.load({MODEL!r}).embed({TEXTS!r}); print(a @ b)"
    printed = run(tmp_path / "bin" / "python", "-I", "-c", program, GODWIT_BUILD_DIR=str(tmp_path / "absent"))
    assert float(printed) == pytest.approx(similarity.expected, abs=2e-3)  # that one may be a GPU's, in 16 bits
