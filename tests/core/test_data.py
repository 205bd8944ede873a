import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moro_core.config.settings import DatasetSettings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.samples import Sample
from moro_core.data.survey import survey
from moro_core.data.tokens import Encoder
from moro_core.errors import BadInput
from tests.support.models import CHATML, byte_tokenizer

DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "ripe?"},
    {"role": "assistant", "content": "ripe"},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Très."},
]


def read(folder, content, name="data.jsonl", template=CHATML, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    dataset = DatasetSettings(**{"source": str(folder / name), "validation_ratio": 0} | options)
    return Corpus.read(survey(dataset), dataset, Encoder(byte_tokenizer(template)), 42, lambda _: None)


def learned(corpus, index=0):
    sample = corpus.sample(index)
    return byte_tokenizer().decode(sample.ids[sample.targets])


@pytest.mark.parametrize("template", [CHATML, None], ids=["chat", "base"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "A plum."}, " plum.<|im_end|>"),
        ({"prompt": "fig?", "completion": "fig"}, "fig<|im_end|>"),
        ({"prompt": "2+2", "completion": 4}, "4<|im_end|>"),
        ({"messages": DIALOGUE}, "ripe<|im_end|>Très.<|im_end|>"),
    ],
)
def test_the_answers_and_their_stop_tokens_are_learned(tmp_path, template, row, expected):
    assert learned(read(tmp_path, json.dumps(row), template=template)).replace(" ", "") == expected.replace(" ", "")


def test_a_table_is_read_by_its_named_columns_with_the_line_of_each_row(tmp_path):
    table = '\ufeffID,dialogue,note\r\n1,"two\r\nlines",first\r\n\r\n2,"a, b","say ""hi"""\r\n'
    corpus = read(tmp_path, table, "data.csv", columns={"prompt": "dialogue", "completion": "note"})
    assert [learned(corpus, index) for index in (0, 1)] == ["first<|im_end|>", 'say "hi"<|im_end|>']
    assert [corpus.origin(index).line for index in (0, 1)] == [2, 5]


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "a.jsonl, line 3: not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "line 2: text is empty"),
        ("a.jsonl", '{"text": "a"}\n{"prompt": "b"}', "line 2: expected"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: .* UTF-8"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: no message is the assistant's"),
        ("a.jsonl", "\n", "no rows"),
        ("a.csv", "ask,reply\na,b", "line 2: .* ask, reply.* dataset.columns"),
        ("a.csv", "prompt,completion\na,b\nc,d,e", "line 3: 3 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d', "line 2: not CSV"),
        ("a.tsv", 'prompt\tcompletion\na\t"To be\nb\tplain\nc\tIt is 5"\n', "line 2: a quote opens"),
        ("a.csv", "text,\nHello, world", "line 2: 2 cells"),
        ("a.csv", "prompt,completion\na,b\nprompt,completion\nc,d", "line 3: this is the header again"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "text is there twice"),
        ("a.csv", b"PAR1\0\0", "not a text file"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, content, says):
    with pytest.raises(BadInput, match=says):
        read(tmp_path, content, name)


def test_a_misspelt_column_gets_a_suggestion(tmp_path):
    with pytest.raises(BadInput, match="Did you mean dialogue"):
        read(tmp_path, "dialogue,note\na,b", "a.csv", columns={"prompt": "dialog", "completion": "note"})


def test_no_validation_sample_is_trained_even_as_a_twin(tmp_path):
    rows = "".join(json.dumps({"text": f"row {min(row, 20)}"}) + "\n" for row in range(40))
    corpus = read(tmp_path, rows, validation_ratio=0.25)
    assert (len(corpus.validation), len(corpus.training)) == (10, 30)
    assert {learned(corpus, each) for each in corpus.validation}.isdisjoint(
        learned(corpus, each) for each in corpus.training
    )


def test_dropped_duplicates_are_in_the_ledger(shop):
    shop.write([{"text": "fig"}, {"text": "plum"}, {"text": "fig"}])
    run = shop.train({"dataset.deduplicate": True})
    assert [(entry["line"], entry["action"]) for entry in run.ledger] == [(3, "skip")]


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 3))
def test_each_epoch_trains_every_sample_once(samples, batch, epoch):
    order = SampleOrder(np.arange(samples), 42, batch)
    steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    assert sorted(index for step in steps for index in order.at(step)) == list(range(samples))


@given(st.lists(st.booleans(), min_size=1, max_size=120), st.integers(2, 50))
def test_windows_train_every_target_once(targets, length):
    sample = Sample(0, np.arange(len(targets) + 1, dtype=np.int32), np.array([False, *targets]))
    windows = sample.clamped(length, "window")
    assert [token for window in windows for token in window.ids[window.targets]] == list(sample.ids[sample.targets])
    assert all(len(window) <= length and not window.targets[0] for window in windows)
