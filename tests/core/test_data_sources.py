"""Which rows of a folder or of several sources are trained, held out or left alone, and how often."""

import json
from collections import Counter

import datasets
import pytest

from moro_core.errors import BadInput
from tests.support.reading import Reading, chat, jsonl, read


def rows(kind, count):
    return [{"text": f"{kind} {number}"} for number in range(count)]


def kinds(reading, samples):
    return Counter(reading.marked(sample).replace("⟦", "").split()[0] for sample in samples)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(jsonl(*content))
    return folder


@pytest.fixture
def saved(tmp_path):
    splits = {"train": rows("fig", 5), "validation": rows("pear", 2), "test": rows("plum", 3)}
    datasets.DatasetDict({name: datasets.Dataset.from_list(each) for name, each in splits.items()}).save_to_disk(
        tmp_path / "saved"
    )
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached " + row["text"]})
    assert list((tmp_path / "saved").rglob("cache-*.arrow"))
    return tmp_path / "saved"


def test_a_saved_dataset_trains_its_train_split_without_the_caches_and_validates_on_its_own_rows(saved, moro):
    reading = Reading(saved, validation_ratio=0.5)
    assert kinds(reading, reading.corpus.training) == {"fig": 5}
    assert kinds(reading, reading.corpus.validation) == {"pear": 2}
    assert "(validation) is held out" in reading.remarks and "are not trained: test" in reading.remarks
    assert json.loads(moro(f"data {saved} --json").out)["samples"] == 7


def test_a_split_that_is_named_is_trained(saved):
    for reading in (Reading(saved / "test"), Reading(saved, split="test")):
        assert kinds(reading, reading.corpus.training) == {"plum": 3}
    both = Reading([saved, saved / "validation"])
    assert kinds(both, both.corpus.training) == {"fig": 5, "pear": 2}


def test_a_missing_split_or_shard_is_named(saved):
    with pytest.raises(BadInput, match=r"has no split extra\. It holds: test, train, validation"):
        Reading(saved, split="extra")
    next((saved / "train").glob("data-*.arrow")).unlink()
    with pytest.raises(BadInput, match=r"lists data-00000-of-00001\.arrow, which is not there"):
        Reading(saved)


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("Bot_TRAIN.jsonl", "Bot_Dev.jsonl", "Bot_Test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("training_data/train.jsonl", "training_data/val.jsonl", "training_data/test.jsonl"),
        ("sft_train.jsonl", "sft_train_eval.jsonl", "sft_train_test.jsonl"),
        ("training/a.jsonl", "eval/a.jsonl", "testing/a.jsonl"),
    ],
)
def test_splits_are_known_by_the_names_that_people_give_them(tmp_path, names):
    reading = Reading(
        write(tmp_path, dict(zip(names, (rows("fig", 4), rows("pear", 2), rows("plum", 1)), strict=True)))
    )
    assert kinds(reading, reading.corpus.training) == {"fig": 4}
    assert kinds(reading, reading.corpus.validation) == {"pear": 2}


def test_a_folder_without_a_train_split_is_read_whole(tmp_path):
    reading = Reading(write(tmp_path, {"test.jsonl": rows("plum", 2), "constraints.jsonl": rows("fig", 3)}))
    assert kinds(reading, reading.corpus.training) == {"plum": 2, "fig": 3}
    assert f"test.jsonl in {tmp_path} is trained like the rest" in reading.remarks


def test_a_glob_names_its_files_and_gets_a_note_if_one_is_a_test_split(tmp_path):
    write(tmp_path, {"train/a.jsonl": rows("fig", 3), "test/a.jsonl": rows("plum", 2)})
    reading = Reading(tmp_path / "*" / "a.jsonl")
    assert len(reading.corpus.training) == 5 and f"test/a.jsonl in {tmp_path} is trained" in reading.remarks


def test_a_file_that_is_named_twice_is_read_once_with_a_pointer_to_the_weights(tmp_path):
    file = str(write(tmp_path, {"figs.jsonl": rows("fig", 3)}) / "figs.jsonl")
    reading = Reading([file, file])
    assert len(reading.samples) == 3 and "set dataset.weights" in reading.remarks


def test_weights_say_how_often_an_epoch_trains_a_row_and_with_a_fraction_rows_take_turns(tmp_path):
    write(tmp_path, {"figs.jsonl": rows("fig", 8), "pears.jsonl": rows("pear", 2)})
    reading = Reading([tmp_path / "figs.jsonl", tmp_path / "pears.jsonl"], weights=[0.5, 3])
    order = reading.corpus.order(10)
    assert order.steps_per_epoch == 1 and kinds(reading, order.at(1)) == {"fig": 4, "pear": 6}
    assert Counter(order.at(1) + order.at(2)) == dict.fromkeys(range(8), 1) | {8: 6, 9: 6}


def test_a_weight_never_brings_a_held_out_row_into_training(tmp_path):
    corpus = read(tmp_path, jsonl(*rows("fig", 10)), weights=[2.5], validation_ratio=0.3).corpus
    assert len(corpus.validation) == 3 and set(corpus.order(99).at(1)) == set(corpus.training)


def test_max_samples_takes_the_first_rows_of_each_source_in_proportion(tmp_path):
    write(tmp_path, {"figs.jsonl": rows("fig", 9), "pears.jsonl": rows("pear", 3)})
    reading = Reading([tmp_path / "figs.jsonl", tmp_path / "pears.jsonl"], max_samples=4)
    assert reading.lines == [1, 2, 3, 1] and "only the first 4 rows are used" in reading.remarks


def test_a_system_prompt_goes_to_the_rows_that_have_none(tmp_path):
    exchange = ("user", "Ripe?"), ("assistant", "Yes.")
    content = jsonl(chat(*exchange), chat(("system", "Be kind."), *exchange))
    without, own = read(tmp_path, content, system_prompt="Be brief.").samples
    assert without.startswith("<|im_start|>system\nBe brief.<|im_end|>") and own == without.replace("brief", "kind")
