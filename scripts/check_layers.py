"""Checks that every #include points down the layers."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Lowest first. A folder of src/ may include itself, the public headers and the folders of earlier rows.
LAYERS = ["base", "problem", "cpu cuda", "ops", "plan", "formats", "calls text audio", "models", "tasks subtitles"]
RANKS = {folder: rank for rank, row in enumerate(LAYERS) for folder in row.split()}
# These stand beside the core, which never includes them, and reach its models through the public headers alone.
OUTSIDERS = {"io": {"base", "formats"}, "cli": {"base", "formats"}}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def owner_of(path: Path) -> str:
    """The layer that a file is in, or else its top folder."""
    top, below, *_ = path.resolve().relative_to(ROOT).parts
    return below if top == "src" else top


def may_include(owner: str, target: str) -> bool:
    if target in (owner, "include"):
        return True
    if owner in OUTSIDERS:
        return target in OUTSIDERS[owner]
    return owner in RANKS and target in RANKS and RANKS[target] < RANKS[owner]


def violations(source: Path) -> Iterator[str]:
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if match := INCLUDE.match(line):
            candidates = (folder / match[1] for folder in (source.parent, ROOT / "src", ROOT / "include"))
            header = next((path for path in candidates if path.is_file()), None)
            if header and not may_include(owner_of(source), owner_of(header)):
                yield f"{source.relative_to(ROOT)}:{number}: {owner_of(source)} may not include {match[1]}"


def main() -> None:
    files = (path for folder in ("include", "src", "cli", "examples") for path in sorted((ROOT / folder).rglob("*")))
    found = [line for path in files if path.suffix in (".c", ".h", ".cu", ".cuh") for line in violations(path)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
