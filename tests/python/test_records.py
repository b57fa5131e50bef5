"""The command's readers, seen through a tokenizer whose ids are the bytes of each text."""

import csv
import gzip
import io
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from command_support import Command, parse_rows, write_byte_tokenizer

TEXTS = ["plain", "", 'say "hi", then; go', "naïve 鳥 🐦", "  spaced  ", '"quoted"', "last"]
MULTILINE = [*TEXTS, "two\nlines", 'gap\n\n"here"\n', "tab\tinside"]


class Reader:
    def __init__(self, command, folder):
        self.command = Command(command, folder)
        self.folder = folder
        self.tokenizer = write_byte_tokenizer(folder / "bytes")

    def run(self, name, content, *flags, status=0):
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return self.command("tokenize", self.tokenizer, path, "--format", "jsonl", *flags, status=status)

    def __call__(self, name, content, *flags):
        return texts_of(self.run(name, content, *flags).stdout)

    def error(self, name, content, *flags):
        message = self.run(name, content, *flags, status=1).stderr
        assert name in message
        return message


def texts_of(output):
    rows = parse_rows(output)
    assert [row["index"] for row in rows] == list(range(len(rows)))
    return [bytes(row["ids"]).decode() for row in rows]


@pytest.fixture(scope="module")
def read(godwit_command, tmp_path_factory):
    return Reader(godwit_command, tmp_path_factory.mktemp("records"))


def table(texts, columns=("id", "text", "note"), **dialect):
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n", **dialect)
    writer.writerow(columns)
    writer.writerows([text if column == "text" else i for column in columns] for i, text in enumerate(texts))
    return out.getvalue()


CLEAN = {
    "a.txt": ("".join(text + "\n" for text in TEXTS), TEXTS),
    "a.jsonl": ("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in MULTILINE), MULTILINE),
    "a.csv": (table(MULTILINE), MULTILINE),
    "a.tsv": (table(MULTILINE, delimiter="\t"), MULTILINE),
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "crcrlf": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "dos end": lambda text: text.encode() + b"\x1a",
    "utf-16": lambda text: ("\ufeff" + text).replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16 big": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 bare": lambda text: text.encode("utf-16-le"),
    "utf-16 big bare": lambda text: text.encode("utf-16-be"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_saved_forms_give_the_clean_texts(read, name, saved):
    content, texts = CLEAN[name]
    assert read(name, SAVED[saved](content)) == texts


@pytest.mark.parametrize("name", CLEAN)
def test_extensions_in_capitals_and_empty_files(read, name):
    assert read(name.upper(), CLEAN[name][0]) == CLEAN[name][1]
    assert read(name, "") == read(name, "\ufeff") == []
    assert "has no texts" in read.run(name, "").stderr


@pytest.mark.parametrize("saved", ["crlf", "crcrlf", "cr", "utf-16"])
def test_characters_and_line_ends_split_between_reads(read, saved):
    texts = ["🐦" * (i % 5) + "é" * (i % 3) for i in range(60_000)]
    assert read("long.txt", SAVED[saved]("".join(text + "\n" for text in texts))) == texts


@pytest.mark.parametrize("saved", ["bom", "crlf", "utf-16", "utf-16 bare"])
def test_a_pipe_that_brings_a_byte_at_a_time(read, saved):
    flags = ["--format", "jsonl", "--input-format", "csv"]
    with read.command.start("tokenize", read.tokenizer, *flags, bufsize=0) as process:
        for byte in SAVED[saved](table(MULTILINE)):
            process.stdin.write(bytes([byte]))
            time.sleep(0.0005)
        assert texts_of(process.communicate()[0]) == MULTILINE


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("texts", [["上一个鳥", "一直往上飞"], ["Привет", "птица"], ["one"]])
def test_utf16_without_a_mark_in_other_scripts(read, encoding, texts):
    assert read("a.txt", "\n".join(texts).encode(encoding)) == texts


def test_lines_are_taken_as_they_are(read):
    texts = ["ab\0", "form\ffeed\u2028and\x85more", "", " ", ""]
    assert read("a.txt", "".join(text + "\n" for text in texts)) == texts


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "id;text\n1;a, b\n", ["a, b"]),
        ("a.csv", "id\ttext\n1\ta, b\n", ["a, b"]),
        ("a.tsv", "id,text\n1,a\n", ["a"]),
        ("a.csv", "sep=:\nid:text\n1:a,b;c\n", ["a,b;c"]),
        ("a.csv", 'Report, "May" 2024\n\n,,\nid,text\n1,a\n', ["a"]),
        ("a.csv", "id, Text ,n\n1, a ,2\n", ["a"]),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "TEXT,text\nno,yes\n", ["yes"]),
        ("a.csv", '"long\nname",text\n1,a\n', ["a"]),
        ("a.csv", "id,text\n\n1,a\n \n,\n2,b,,\n\n", ["a", "", "b"]),
        ("a.csv", 'id,text\n1,a 5" nail\n', ['a 5" nail']),
        ("a.csv", 'text\na, b; c\n\n"d, e"\n"f" g\n', ["a, b; c", "", "d, e", '"f" g']),
        ("a.csv", "id,text\n", []),
        ("a.tsv", 'id\ttext\n1\t"Hi," he said\n2\t"open\n3\tclose"\n4\t"\n', ['"Hi," he said', '"open', 'close"', '"']),
        ("a.tsv", 'text\tn\n"open\t1\nplain\t2\nclose"\t3\n', ['"open', "plain", 'close"']),
        ("a.tsv", 'text\ta\tb\n"x\ty"\t1\n', ['"x']),
        ("a.jsonl", '\n{"text": "a", "n": NaN}  \n\n\ufeff{" Text": "b"}\n', ["a", "b"]),
        ("a.jsonl", json.dumps({"text": "\\ud836\\udc00\U0002dfff"}), ["\\ud836\\udc00\U0002dfff"]),
        ("a.ndjson", '{"text": "\\u0000\\ud83d\\udc26\\ud836\\udc00"}\n', ["\0🐦\U0001d800"]),
    ],
)
def test_tables_and_objects_as_people_write_them(read, name, content, texts):
    assert read(name, content) == texts


@pytest.mark.parametrize(
    ("name", "content", "warning", "texts"),
    [
        ("a.csv", "Title\nid,text\n1,a\n", "header is on line 2", ["a"]),
        ("a.csv", "Text\nid,text\n1,a\n", "line 2 looks like a header", ["id,text", "1,a"]),
        ("a.csv", 'Text,\nMay,\n"id","text"\n1,a\n', "line 3 looks like a header", ["May", "id", "1"]),
        ("a.csv", "text,n\na,1\nb\n", "fewer cells", ["a", "b"]),
        ("a.csv", "id,text\n1,a\nTotal,\n", "line 3", ["a", ""]),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n', "line 2", ["a", ""]),
    ],
)
def test_guesses_come_with_a_warning(read, name, content, warning, texts):
    result = read.run(name, content)
    assert texts_of(result.stdout) == texts
    assert "warning" in result.stderr
    assert warning in result.stderr


def test_fields_are_chosen_by_name(read):
    assert read("a.csv", "Größe,b,text\nx,y,z\n", "--field", "GRÖßE", "--pair-field", "b") == ["xy"]
    assert read("a.jsonl", '{"a": "x", "b": ""}\n', "--field", "a", "--pair-field", "b") == ["x"]
    assert read("a.csv", "text,n\n", "--input-format", "text") == ["text,n"]
    assert "--pair-field" in read.error("a.csv", "text,n\n1,2\n", "--pair-field", "b")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", "ok\ncafé\n".encode("cp1252"), ["line 2", "0xE9", "iconv"]),
        ("a.csv", 'id,text\n1,"a\nb’"\n'.replace("’", "\u2019").encode("cp1252"), ["line 3", "UTF-8"]),
        ("a.txt", b"ok\n\xed\xa0\x80\n", ["line 2", "UTF-8"]),
        ("a.txt", "ok\nbird".encode("utf-16")[:-1], ["line 2", "UTF-16"]),
        ("a.txt", "ok\n\ud800x\n".encode("utf-16", "surrogatepass"), ["line 2", "UTF-16"]),
        ("a.txt", b"ok\n" * 100 + "appended\n".encode("utf-16-le"), ["UTF-16"]),
        ("a.txt", "ok\n".encode("utf-32"), ["UTF-32"]),
        ("a.txt", gzip.compress(b"ok\n"), ["gzip"]),
        ("a.csv", b"PK\x03\x04rest", ["export"]),
        ("a.txt", b"\x7fELF\2\1\1" + bytes(100), ["binary"]),
        ("a.csv", "id,body\n1,a\n", ['"text"', "id,body", "--field"]),
        ("a.csv", "text,text\na,b\n", ["2 columns"]),
        ("a.csv", "id,text\n1,a\n2,b, c\n", ["line 3", "3 cells", "quotes"]),
        ("a.csv", 'id,text\n1,"open\n2,b\n', ["line 2", "never closed"]),
        ("a.csv", 'id,text\n1,"a \\"b\\" c"\n', ["line 2", "double"]),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', ["line 2", '"body"', "--field"]),
        ("a.jsonl", '{"text": ["a"]}\n', ["line 1", "array"]),
        ("a.jsonl", '{"text": "a"} {"text": "b"}\n', ["one object"]),
        ("a.jsonl", '{"text": "a",}\n', ["not valid JSON"]),
        ("a.jsonl", '{\n  "text": "a"\n}\n', ["jq -c"]),
        ("a.json", '[{"text": "a"}]\n', ["array", "jq -c"]),
        ("a.jsonl", "plain words\n", ["--input-format text"]),
    ],
)
def test_errors_name_the_cause(read, name, content, words):
    message = read.error(name, content)
    assert all(word in message for word in words), message


def test_results_before_a_bad_line_are_written(read):
    assert texts_of(read.run("a.txt", b"one\ntwo\n\xff\n", status=1).stdout) == ["one", "two"]


def test_what_is_not_a_file(read):
    assert "directory" in read.command.error("tokenize", read.tokenizer, read.folder)
    assert "gone.txt: No such file" in read.command.error("tokenize", read.tokenizer, read.folder / "gone.txt")
    assert "--text" in read.command.error("tokenize", read.tokenizer, "a sentence", cwd=read.folder)
    assert "64 MiB" in read.command.error("tokenize", read.tokenizer, "/dev/zero")


def test_many_open_quotes_take_linear_time(read):
    count = 50_000
    assert read("a.tsv", "text\n" + '"open\n' * count) == ['"open'] * count
    assert read("a.csv", 'id,text\n1,"' + '""\n' * count + '"\n') == ['"\n' * count]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    texts=st.lists(st.text(alphabet='ab ",;\t\né', max_size=8), max_size=5),
    columns=st.sampled_from([("text",), ("text", "n"), ("id", "text"), ("id", "text", "n")]),
    delimiter=st.sampled_from(",;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_is_read_back(read, texts, columns, delimiter, quoting):
    assert read("random.csv", table(texts, columns, delimiter=delimiter, quoting=quoting)) == texts
