"""`moro plan` and `moro init`. How close a prediction comes on real models is measured in benchmarks/."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import yaml

from moro_core.data.corpus import SampleOrder
from tests.support.models import FAMILIES, byte_tokenizer, write_family, write_model
from tests.support.workshop import text_of, texts

EIGHT_BILLION = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.fixture
def large_model(shop):
    """A config and a tokenizer, and no weights."""
    transformers.LlamaConfig(**EIGHT_BILLION, max_position_embeddings=2**17).save_pretrained(shop.folder / "large")
    byte_tokenizer().save_pretrained(shop.folder / "large")
    return "large"


def planned(moro, flags=""):
    result = moro(f"plan --json {flags}")
    assert result.code == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(("card", "usable_mb"), [(16, 15360), (24, 23552), (48, 48128)])
def test_a_declared_card_alone_gives_its_budget(shop, moro, card, usable_mb):
    assert planned(moro, f"--vram {card}")["usable_mb"] == usable_mb
    shown = moro(f"plan --vram {card}").out
    assert f"{usable_mb:,} MB" in shown and "for one device" in shown


def test_the_predicted_peak_is_near_that_of_the_run(any_shop, wide_model):
    any_shop.write([*texts(7, 300), {"text": text_of(1500)}])
    run = any_shop.config({"model.name": str(wide_model)})
    plan, _ = (
        subprocess.run([sys.executable, "-m", "moro_core", *command], check=True, capture_output=True).stdout
        for command in (["plan", "--json"], ["train"])
    )
    plan, peaks = json.loads(plan), run.column("step", "memory_mb")
    assert plan["peak_mb"] == pytest.approx(max(peaks), rel=0.15)
    assert (plan["level"], plan["worst"]["length"], run.levels) == (0, 1501, set())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_traced(shop, moro, family):
    if family == "mixtral" and torch.__version__ < "2.9":
        pytest.skip("on this PyTorch, transformers' experts look at values, so the plan is a rough guess")
    write_family(shop.folder / family, family)
    plan = planned(moro, f"--model {family} --data data.jsonl --vram 16")
    assert not any("rough" in note for note in plan["notes"])
    assert plan["worst"]["parts_mb"]["activations"] > 0


def test_a_model_that_cannot_be_traced_gets_a_guess_that_says_so(shop, moro, monkeypatch, large_model):
    traced = planned(moro, "--model large --vram 80 --set training.batch_size=2")["worst"]["parts_mb"]["activations"]
    monkeypatch.setattr("moro_core.planning.tracing._MOST_OPERATIONS", 10)
    guessed = planned(moro, "--model large --vram 80 --set training.batch_size=2")
    assert any("rough" in note for note in guessed["notes"])
    assert traced / 2 < guessed["worst"]["parts_mb"]["activations"] < traced * 2


def test_a_model_is_sharded_only_if_a_card_cannot_hold_it(shop, moro, large_model):
    def plan(flags):
        return planned(moro, f"--model large --set dataset.max_seq_length=256 --workers 8 {flags}")

    assert plan("--vram 80")["least_shards"] == 0
    all_weights = plan("--vram 80 --set adapter.type=none")
    assert (all_weights["fits"], all_weights["least_shards"]) == (True, 2)
    assert all_weights["worst"]["parts_mb"]["optimizer"] == pytest.approx(all_weights["parameters"] / 2**20, abs=1)
    assert not plan("--vram 80 --set adapter.type=none --set cluster.sharding=none")["fits"]
    on_small_cards = plan("--vram 12")
    assert (on_small_cards["least_shards"], on_small_cards["streamed_layers"]) == (3, 0)
    assert plan("--vram 24 --set adapter.type=none --workers 2")["least_shards"] > 2
    refusal = moro("plan --model large --workers 2 --set cluster.sharding=full --set model.quantization=nf4")
    assert "cannot be sharded, since it is quantized" in refusal.err


def test_a_smaller_card_needs_a_higher_level(shop, moro, large_model):
    shop.write([*texts(63, 400), {"text": text_of(3000)}])
    flags = "--model large --data data.jsonl --set training.batch_size=4 --set healing.exact_rungs=false"
    plans = {card: planned(moro, f"{flags} --vram {card}") for card in (160, 30, 24, 17.15)}
    assert [plan["level"] for plan in plans.values()] == [0, 2, 3, 4]
    assert all(plan["worst"]["healed_peak_mb"] <= plan["usable_mb"] for plan in plans.values())
    assert (plans[30]["typical"]["level"], plans[30]["recommendations"]) == (0, [])
    assert plans[17.15]["samples_clamped"] == 1
    assert plans[30]["worst"]["parts_mb"]["weights"] == pytest.approx(8.03e9 * 2 / 2**20, rel=0.02)


def test_the_exact_rungs_and_streaming_are_predicted_with_their_cost(shop, moro, large_model):
    shop.write([*texts(15, 400), {"text": text_of(8000)}])
    plans = [planned(moro, f"--model large --data data.jsonl --vram {card}") for card in (19.5, 17.9, 10, 7)]
    assert [(plan["level"], plan["samples_clamped"], plan["fits"]) for plan in plans] == [(3, 0, True)] * 4
    assert [plan["worst"]["rung"] for plan in plans[:2]] == ["offload", "tiles"]
    assert 1 < plans[0]["worst"]["time_factor"] < plans[1]["worst"]["time_factor"]
    assert 0 == plans[1]["streamed_layers"] < plans[2]["streamed_layers"] < plans[3]["streamed_layers"]
    assert all(plan["longest_whole_row"] > 8000 for plan in plans)


def test_an_automatic_batch_that_does_not_fit_gets_a_token_limit_that_does(shop, moro, large_model):
    shop.write(texts(64, 400))
    flags = "--model large --data data.jsonl --vram 28"
    [advice] = planned(moro, flags)["recommendations"]
    [(key, tokens)] = advice["settings"].items()
    assert key == "training.micro_batch_tokens" and tokens > 1000
    assert planned(moro, f"{flags} --set {key}={tokens}")["typical"]["level"] == 0


def test_the_longest_row_counts_even_in_a_short_last_step(shop, moro):
    rows = texts(5, 200)
    rows[SampleOrder({1: np.arange(5)}, 42, 4).at(2)[0]] = {"text": text_of(300)}
    shop.write(rows)
    shop.config({"training.batch_size": 4, "training.gradient_accumulation_steps": 1})
    plan = planned(moro, "--vram 16")
    assert plan["longest_row"] == 301 < plan["worst"]["tokens"]
    shown = moro("plan --vram 16 --set dataset.max_seq_length=250 --set healing.clamp=truncate").out
    assert "1 sample over 250 tokens will be cut off" in shown


def test_what_does_not_fit_gets_settings_that_do(shop, moro, large_model):
    flags = "--model large --data data.jsonl --vram 12 --set adapter.type=none --set model.offload=false"
    shown = moro(f"plan {flags}").out
    assert "It does not fit" in shown
    advice = " ".join(line.strip() for line in shown.splitlines() if line.startswith("  --set"))
    assert "model.quantization=nf4" in advice
    assert planned(moro, f"{flags} {advice}")["level"] == 0


def test_init_writes_a_short_file_that_fits_the_card(shop, moro, large_model):
    shop.write(texts(40, 2000))
    assert moro("init --model large --vram 16 --set model.offload=false").code == 0
    text = (shop.folder / "moro.yaml").read_text()
    written = yaml.safe_load(text)
    assert (written["dataset"]["source"], written["model"]["quantization"]) == ("./data.jsonl", "nf4")
    assert len(text.splitlines()) < 30 and "# 40 rows of plain text" in text
    assert planned(moro)["typical"]["level"] == 0
    moro("init --output kept.yaml --set model.quantization=none")
    assert yaml.safe_load((shop.folder / "kept.yaml").read_text())["model"]["quantization"] == "none"
    assert moro("init").code == 2
    assert (shop.folder / "moro.yaml").read_text() == text


def test_init_guesses_the_columns_and_its_file_trains(shop, moro, tiny_model, monkeypatch):
    monkeypatch.setenv("MORO_NOTIFY_URLS", "json://secret@127.0.0.1:1")
    (shop.folder / "a#b:c.csv").write_text("Dialogue: full,note\n" + "Where does it hurt?,Knee.\n" * 4)
    assert moro(f"init a#b:c.csv --model {tiny_model} --set project.name=1.10").code == 0
    assert "secret" not in (shop.folder / "moro.yaml").read_text()
    monkeypatch.delenv("MORO_NOTIFY_URLS")
    assert moro("train").code == 0
    assert shop.record("1.10").column("step", "target_tokens") == [4 * (len("Knee.") + 1)] * 10


def test_init_without_data_or_a_connection_still_writes_a_start(shop, moro, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(shop.folder / "empty"))
    assert "Not fitted to the card" in moro("init").out
    for name in ("moro.yaml", "data.jsonl"):
        (shop.folder / name).unlink()
    assert "no data is named" in moro("init").out
    assert "data.jsonl: no such data file" in moro("train").err


def test_dropout_in_attention_costs_memory_on_a_cpu_only(shop, moro):
    def activations(dropout, flags):
        write_model(shop.folder / "gpt2", kind="gpt2", **FAMILIES["gpt2"] | {"attn_pdrop": dropout})
        return planned(moro, f"--model gpt2 --vram 16 {flags}")["worst"]["parts_mb"]["activations"]

    assert activations(0.1, "--device cpu") > 3 * activations(0.0, "--device cpu")
    assert activations(0.1, "") == activations(0.0, "")
