"""Containers: however a file was saved, it gives the clean file's samples or a message that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow.parquet
import pytest
import zstandard

from moro_core.data.preview import preview
from moro_core.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS
from moro_core.data.streams import open_bytes, plain_suffix
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from tests.support.models import byte_tokenizer
from tests.support.reading import Reading, chat, jsonl, read

ROWS = [
    {"prompt": "Crème brûlée, s'il vous plaît?", "completion": 'It is "très" sucré.\nVoilà, c’est prêt.'},
    {"prompt": "What is half of three?", "completion": "1.50"},
    {"prompt": "None", "completion": "NA"},
]
LINES = jsonl(*ROWS)
TABLE = (
    'prompt,completion\n"Crème brûlée, s\'il vous plaît?","It is ""très"" sucré.\nVoilà, c’est prêt."\n'
    "What is half of three?,1.50\nNone,NA\n"
)


def table(separator, header="prompt{}completion"):
    cells = (separator.join('"' + cell.replace('"', '""') + '"' for cell in row.values()) for row in ROWS)
    return "\n".join([header.format(separator), *cells])


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def zstd_with_a_long_window(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return packer.compress(content) + packer.flush()


SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x02\0\0\0ab"
CHECKED_FRAME = zstandard.ZstdCompressor(write_checksum=True).compress(LINES.encode())
SAME_ROWS = {
    "jsonl-named.txt": LINES,
    "bom-and-crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "joined-with-cat.jsonl": "".join("\ufeff" + jsonl(row) for row in ROWS),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "key-case.jsonl": LINES.replace('"prompt"', '"Prompt "'),
    "pasted.jsonl": f"```json\n{LINES}```",
    "utf-16.jsonl": LINES.encode("utf-16"),
    "utf-16-unmarked.jsonl": LINES.encode("utf-16-le"),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "text": "About these rows", "data": ROWS}, indent=1),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": TABLE,
    "csv-named.dat": TABLE,
    "excel.csv": ("\ufeff" + TABLE.replace("\n", "\r\n")).encode(),
    "windows.csv": TABLE.encode("cp1252"),
    "semicolons.csv": table(";"),
    "declared.csv": "sep=;\n" + table(";"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "tabs.tsv": table("\t"),
    "header.csv": table(",", " PROMPT {} Completion"),
    "title.csv": "Export of 3 May,\n,\n" + TABLE + ",\n\n",
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed-unnamed.csv": gzip.compress(TABLE.encode()),
    "packed.bz2": bz2.compress(LINES.encode()),
    "packed.xz": lzma.compress(LINES.encode()),
    "packed.jsonl.zst": CHECKED_FRAME,
    "frames.csv.ZST": b"".join(SKIPPABLE_FRAME + zstandard.compress(bytes([byte])) for byte in TABLE.encode()),
    "long-window.zst": zstd_with_a_long_window(LINES.encode()),
    "columns.parquet.zst": zstandard.compress(parquet(ROWS)),
    "columns.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_form_gives_the_same_samples(tmp_path, name):
    found = read(tmp_path, SAME_ROWS[name], name, tokenizer=byte_tokenizer(None))
    assert found.samples == [f"{row['prompt']}\n⟦{row['completion']}<|im_end|>⟧" for row in ROWS]
    assert not found.skips


def test_zstd_is_unpacked_a_little_at_a_time(tmp_path):
    (path := tmp_path / "a.txt.zst").write_bytes(zstandard.compress(bytes(1 << 24)) * 64)
    tracemalloc.start()
    with open_bytes(path) as content:
        size = content.seek(0, io.SEEK_END)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (size, plain_suffix(path)) == (1 << 30, ".txt")
    assert peak < size / 8


def test_a_guessed_code_page_is_announced_and_can_be_overruled(tmp_path):
    content = "text\nСпелые сливы и груши лежат на столе в саду у бабушки\n".encode("cp1251")
    assert "cp1251" in read(tmp_path, content, "a.csv").remarks
    assert "Ñïåëûå" in "".join(read(tmp_path, b"text\n-" + content[5:], "a.csv", encoding="cp1252").samples)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "It’s £5 at the café"),
        ("cp1252", "A naïve résumé, written at 25°C"),
        ("cp1252", "Die süßen Pflaumen wachsen hinter der großen Mühle"),
        ("cp1252", "¿Cuántas ciruelas comió el niño mañana?"),
        ("cp1250", "Dojrzałe śliwki leżą na stole w ogrodzie mojej babci"),
        ("cp1254", "Olgun erikler bahçedeki masanın üstünde duruyor, değil mi?"),
        ("cp932", "庭のテーブルの上に熟したすももがあります。"),
        ("gbk", "成熟的李子放在花园的桌子上，我们明天一起去吃。"),
    ],
)
@pytest.mark.parametrize("plain_rows", [1, 3000])
def test_a_code_page_is_read_wherever_the_file_first_shows_it(tmp_path, encoding, text, plain_rows):
    rows = f'Say it,"{text}"\r\n' * (1 if encoding == "cp1252" else 30)  # it alone gets the benefit of the doubt
    content = "prompt,completion\r\n" + "What is ripe?,The plums are.\r\n" * plain_rows + rows
    found = read(tmp_path, content.encode(encoding), "a.csv")
    assert found.learned(plain_rows) == [f"{text}<|im_end|>"]
    assert f"line {plain_rows + 2}: not UTF-8" in found.remarks


def test_utf_8_that_is_damaged_at_its_start_shows_in_the_excerpt_and_can_be_insisted_on(tmp_path):
    content = jsonl({"text": "Crème brûlée"}).encode() + b'{"text": "caf\xe9"}'
    assert "Crème" not in (remarks := read(tmp_path, content).remarks) and "set dataset.encoding, to utf-8" in remarks
    insisted = read(tmp_path, content, encoding="utf-8")
    assert (insisted.samples, len(insisted.skips)) == (["C⟦rème brûlée<|im_end|>⟧"], 1)


def test_a_single_object_is_one_row(tmp_path):
    assert len(read(tmp_path, json.dumps(chat(("user", "a"), ("assistant", "b")), indent=2), "a.json").samples) == 1


@pytest.mark.parametrize("indent", [None, 2])
def test_a_rows_own_list_is_not_taken_for_the_rows(tmp_path, indent):
    rows = [row | {"examples": [{"prompt": "a", "completion": "b"}]} for row in ROWS]
    found = read(tmp_path, "\n".join(json.dumps(row, indent=indent) for row in rows))
    assert found.samples == read(tmp_path, LINES).samples
    assert len(read(tmp_path, jsonl(*({"examples": row["examples"]} | row for row in rows))).samples) == 3


def test_what_stands_beside_the_rows_is_reported(tmp_path):
    assert "not read: system, notes" in read(tmp_path, json.dumps({"system": "a", "data": ROWS, "notes": 1})).remarks
    assert read(tmp_path, "Frage,Antwort\na,b\nQuestion,Answer\nc,d", "a.csv").skips[1].startswith("a.csv line 2")


def test_each_row_keeps_its_line(tmp_path):
    assert read(tmp_path, SAME_ROWS["title.csv"], "a.csv").lines == [4, 6, 7]
    assert read(tmp_path, SAME_ROWS["indented.json"], "a.json").lines == [2, 6, 10]


@pytest.mark.parametrize(
    ("name", "content", "passages"),
    [
        ("a.txt", "One, two.\nThree, four.\n", ["One, two.", "Three, four."]),
        ("a.txt", "One\ntwo.\n\n\nThree.\n", ["One\ntwo.", "Three."]),
        ("a.txt", "Chat\nHello\n", ["Chat", "Hello"]),
        ("a.md", "# A\n## B\nb\n```\n# no\n```\n# C\nc", ["# A\n## B\nb\n```\n# no\n```", "# C\nc"]),
    ],
)
def test_prose_is_divided_into_passages(tmp_path, name, content, passages):
    assert read(tmp_path, content, name).samples == [f"{text[0]}⟦{text[1:]}<|im_end|>⟧" for text in passages]


def test_parquet_structs_do_not_gain_the_keys_of_other_rows(tmp_path):
    def calling(arguments):
        return chat(("user", "a"), {"role": "assistant", "tool_calls": [{"name": "pick", "arguments": arguments}]})

    rows = [calling({"fruit": "fig"}), calling({"count": 2})]
    assert read(tmp_path, parquet(rows), "a.parquet").samples == read(tmp_path, jsonl(*rows)).samples


def test_a_folder_gives_its_rows_and_not_its_readme_and_a_glob_what_it_matches(tmp_path):
    for name in ("b.jsonl", "a.jsonl", ".hidden.jsonl", "README.md", "dataset_info.json"):
        (tmp_path / name).write_text(jsonl({"text": f"-{name}"}))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    folder = Reading(tmp_path)
    assert folder.samples == ["-⟦a.jsonl<|im_end|>⟧", "-⟦b.jsonl<|im_end|>⟧"]
    assert "README.md" in folder.remarks
    assert Reading(tmp_path / "b*.jsonl").samples == folder.samples[1:]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "line 3: not JSON"),
        ("a.jsonl", '{"text": "b"\n{"text": "a"}', "line 1: not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "line 2: text is empty"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "b"}', "line 2: expected"),
        ("a.jsonl", jsonl({"text": "é" * 9000}).encode() + b'{"text": "\xe9"}', "line 2: text has bytes that are not"),
        ("a.jsonl", '{"text": "a"}\n{"text": "a", "text": "b"}', "line 2: the key text is there twice"),
        ("a.json", '[\n {"text": "b" "c"},\n {"text": "a"}\n]', "line 2, row 1: not JSON"),
        ("a.csv", "prompt,completion\na,b\nc,d,e", "line 3: 3 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d', "line 2: not CSV"),
        ("a.csv", "prompt,completion\na,b\nc,", "line 3: completion is empty"),
        ("a.csv", "prompt,completion\na,b\nprompt,completion", "line 3: this is the header again"),
    ],
)
def test_a_broken_row_is_skipped_with_its_line_and_costs_no_other(tmp_path, name, content, says):
    found = read(tmp_path, content, name)
    assert len(found.samples) == len(found.skips) == 1
    assert says in found.skips[0]


def test_two_stray_quotes_that_make_valid_csv_are_pointed_out(tmp_path):
    assert "line 2: a quoted cell" in read(tmp_path, 'prompt,completion\na,"To be\nb,c\nd,5"\n', "a.csv").remarks


def test_a_32_bit_number_in_parquet_stays_as_it_was_written(tmp_path):
    columns = {"question": ["A tenth?"], "answer": pyarrow.array([0.1], "float32")}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert Reading(tmp_path / "a.parquet").learned() == ["0.1<|im_end|>"]


def test_stray_quotes_in_a_tsv_are_text(tmp_path):
    found = read(tmp_path, 'prompt\tcompletion\na\t"To be\nb\tplain\nc\tIt is 5"\n', "a.tsv")
    assert [found.learned(index)[0] for index in range(3)] == [
        f"{answer}<|im_end|>" for answer in ('"To be', "plain", 'It is 5"')
    ]


UNREADABLE = {
    "no rows": ("a.jsonl", "\n"),
    "cut short": ("a.json", '[{"text": "a"},'),
    "damaged or cut short": ("a.gz", gzip.compress(LINES.encode())[:-9]),
    "middle of a zstd frame": ("a.zst", CHECKED_FRAME + CHECKED_FRAME[:-9]),
    "checksum": ("a.zst", CHECKED_FRAME[:-4] + bytes(4)),
    "damaged.*zstd": ("a.zst", CHECKED_FRAME + b"something else"),
    "Parquet file is damaged": ("a.parquet", parquet(ROWS)[:-20]),
    "more follows": ("a.json", json.dumps({"train": ROWS, "test": ROWS})),
    "spreadsheet": ("a.csv", b"PK\x03\x04"),
    "RTF": ("a.txt", "{\\rtf1\\ansi a}"),
    "Git LFS": ("a.jsonl", "version https://git-lfs.github.com/spec/v1"),
    "not a text file": ("a.csv", bytes(range(256)) * 9),
    "two columns are named text": ("a.csv", "text,text\na,b"),
    "line 2: a row may hold": ("a.jsonl", jsonl({"text": "a"}, {"text": "a" * MAX_ROW_CHARACTERS})),
    "line 1: a row may be nested": ("a.jsonl", '{"text": ' + "[" * MAX_NESTING + "]" * MAX_NESTING + "}"),
    "row 1: a row may be nested": ("a.json", '[{"text": ' + "[" * 100_000),
}


@pytest.mark.parametrize("says", UNREADABLE)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, says):
    name, content = UNREADABLE[says]
    with pytest.raises(BadInput, match=f"{name}.*{says}"):
        read(tmp_path, content, name)


@pytest.mark.parametrize(
    ("sound", "broken", "ratio", "stops"),
    [(10, 5, 0.01, False), (10, 6, 0.01, True), (693, 7, 0.01, False), (692, 7, 0.01, True), (10, 9, 0.5, False)],
)
def test_many_broken_rows_stop_the_run_before_it_begins(shop, moro, sound, broken, ratio, stops):
    shop.write([{"text": "fig"}] * sound + [{"text": ""}] * broken)
    run = shop.config({"dataset.max_broken_ratio": ratio, "training.max_steps": 1})
    result = moro("train")
    if stops:
        assert (result.code, run.path.exists()) == (2, False)
        assert f"line {sound + 1}" in result.err and "dataset.max_broken_ratio" in result.err
    else:
        assert [entry["line"] for entry in run.ledger] == list(range(sound + 1, sound + broken + 1))
        assert "text is empty" in run.ledger[0]["reason"]
        assert f"{broken} samples skipped" in result.out.splitlines()[-1]


@pytest.mark.parametrize(("line", "encoding", "is_blamed"), [(1, "plum", True), (-5, "utf-8", False)])
def test_a_preview_blames_only_an_encoding_that_is_at_fault(shop, line, encoding, is_blamed):
    shown = preview(Origin(str(shop.folder / "data.jsonl"), line), encoding)
    assert shown.startswith("(no preview") and (encoding in shown) == is_blamed
