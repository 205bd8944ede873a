"""Each sample's loss, the hardest rows, and excluding rows."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

from moro_core.run.commands import Command, send
from moro_core.run.events import SampleLoss, Step
from moro_core.run.hardness import hardest_samples, samples_of_step
from moro_core.run.ledger import Origin
from moro_core.run.rollbacks import before_they_were_trained
from moro_core.run.sample_losses import SampleLossWriter, Sources, read_records, sources_of
from tests.support.workshop import assert_same_weights, orders, texts

GARBLED = {"text": "qz#X 0|9_~ Jk^w {v}Z@ 7&Q"}


def lines_at(run, step):
    return sorted(each.line for each in samples_of_step(run.run, step))


def train_with(shop, at_step, command, settings=None, **options):
    """Sends the command once, as a step is committed."""
    waiting = [command]

    def on_event(event):
        if isinstance(event, Step) and event.step == at_step and waiting:
            send(shop.record().run, waiting.pop())

    return shop.train(settings, on_event=on_event, **options)


@pytest.mark.parametrize(("fast_paths", "depth"), [(True, 4), (False, 4), (False, 0)])
def test_a_samples_loss_is_that_of_plain_transformers_however_the_step_is_split(shop, monkeypatch, fast_paths, depth):
    monkeypatch.setattr("moro_core.model.loss._DEPTH_OF_A_LOSS", depth)  # 0: the graph has no log-probabilities
    shop.write(rows := [{"text": "plum and pear, " * 12 + row["text"]} for row in texts(16)])
    settings = {"training.fast_paths": fast_paths, "training.batch_size": "auto", "training.max_steps": 2}
    run = shop.train(settings | {"training.learning_rate": 1e-12}, inject=["oom@2"])
    model, tokenizer = (
        AutoPeftModelForCausalLM.from_pretrained(run.run.final),
        AutoTokenizer.from_pretrained(run.run.final),
    )
    found = samples_of_step(run.run, 1) + samples_of_step(run.run, 2)
    assert sorted(each.line for each in found) == list(range(1, 17))
    for each in found:
        ids = torch.tensor([[*tokenizer(rows[each.line - 1]["text"]).input_ids, tokenizer.eos_token_id]])
        assert each.loss == pytest.approx(model(input_ids=ids, labels=ids).loss.item(), abs=1e-4)


def test_garbled_rows_are_the_hardest_early_or_late_and_are_shown_as_text(tuning, moro):
    rows = orders(200)
    rows[16] = rows[90] = rows[150] = GARBLED
    tuning.write(rows)
    run = tuning.train({"training.max_steps": 100, "training.learning_rate": 1e-2, "dataset.validation_ratio": 0})
    found = json.loads(moro("samples run --hardest 1000 --json").out)["samples"]
    assert sorted(each["line"] for each in found) == list(range(1, 201)), "each once, though trained twice"
    assert {each["line"] for each in found[:3]} == {17, 91, 151}
    step = json.loads(moro(f"samples run --step {found[0]['step']} --json").out)["samples"]
    assert (step[0]["line"], step[0]["loss"], len(step)) == (found[0]["line"], found[0]["loss"], 4)
    assert f"Trained         {GARBLED['text'][1:]}" in moro("samples run").out
    shutil.rmtree(sources_of(run.run).tokens)
    assert f"In the file     {json.dumps(GARBLED)}" in moro("samples run").out
    assert "has not trained step 101" in moro("samples run --step 101").err


def test_a_late_wrong_row_outranks_the_higher_losses_of_the_first_steps(shop):
    run = shop.record().run
    run.path.mkdir(parents=True)
    writer = SampleLossWriter(run, Sources(["a"]), pytest.fail)
    for step in range(1, 101):
        rows = range(8 * step, 8 * step + 8)
        losses = {row: 1.5 if row == 700 else (0.2 + 4 * 0.95**step) * (0.6 + row % 5 / 5) for row in rows}
        writer.write(step, [SampleLoss(file="a", line=k, loss=v, target_tokens=9, sample=k) for k, v in losses.items()])
    assert hardest_samples(run, 100, 1)[0].line == 700


def test_the_losses_follow_a_rollback_a_resume_and_a_torn_write(shop):
    settings = {"training.save_steps": 2, "healing.certify_after": 1, "healing.lr_backoff": 1}
    calm = shop.train(settings, "calm")
    run = shop.train(settings, inject=["nan@6"], stop_after=7)
    with run.run.sample_losses.open("ab") as file:
        file.write(b"torn")
    shop.train(settings)
    assert run.run.sample_losses.read_bytes() == calm.run.sample_losses.read_bytes()
    assert sorted(each["line"] for each in run.events("divergence")[0]["samples"]) == lines_at(calm, 6)


def test_an_excluded_row_leaves_a_gap_is_in_the_ledger_and_stays_out_after_a_resume(shop):
    settings = {"training.epochs": 2}
    calm = shop.train(settings, "calm")
    trained, to_come = lines_at(calm, 1)[0], lines_at(calm, 8)[0]
    command = Command("exclude", [f"data.jsonl:{trained}", f"{shop.folder}/data.jsonl:{to_come}"])
    run = train_with(shop, 3, command, settings, stop_after=4)
    assert run.state.excluded_rows == [f"data.jsonl:{line}" for line in sorted((trained, to_come))]
    shop.train(settings)
    for step in range(4, 21):
        assert lines_at(run, step) == [line for line in lines_at(calm, step) if line not in (trained, to_come)]
    assert {(each["line"], each["action"]) for each in run.ledger} == {(trained, "skip"), (to_come, "skip")}
    assert run.finished["samples_skipped"] == 2 and "0 data loss" not in run.log


def test_excluding_with_a_rollback_to_the_pruned_start_equals_a_run_that_never_had_the_row(shop):
    settings = {"training.save_steps": 1, "training.keep_checkpoints": 1, "healing.certify_after": 0}
    place = f"data.jsonl:{lines_at(shop.train(settings, 'calm'), 1)[0]}"
    without = shop.train(settings | {"dataset.exclude": [place]}, "without")
    run = train_with(shop, 8, Command("exclude", [place], back_to=0), settings)
    assert run.events("checkpoint", step=0, status="removed") and run.column("rollback", "to_step") == [0]
    assert_same_weights(run, without)
    assert run.state.excluded_rows == without.state.excluded_rows == [place]
    assert not list(run.run.checkpoints.glob(".*"))


def test_nothing_is_excluded_if_its_checkpoint_was_pruned_after_the_price_was_shown(shop):
    settings = {"training.save_steps": 1, "training.keep_checkpoints": 1, "healing.certify_after": 0}
    run = train_with(shop, 8, Command("exclude", ["data.jsonl:1"], back_to=2), settings)
    assert "checkpoint 2 has just been pruned" in run.events("command", status="refused")[0]["message"]
    assert not run.ledger and not run.events("rollback")


def test_an_exclusion_outlasts_a_resume_from_an_earlier_checkpoint_and_the_loss_of_its_setting(shop):
    settings = {"training.save_steps": 2, "dataset.exclude": ["data.jsonl:1"]}
    run = train_with(shop, 3, Command("exclude", ["data.jsonl:2"]), settings, stop_after=5)
    shop.train({"training.epochs": 2}, resume=str(run.run.checkpoints / "step-000002"))
    assert run.finished["samples_skipped"] == 2
    assert not {1, 2} & {line for step in range(3, 21) for line in lines_at(run, step)}


def test_steps_whose_losses_were_not_kept_say_so_and_count_as_having_trained_any_row(shop, moro):
    settings = {"training.save_steps": 2, "healing.certify_after": 0, "training.keep_checkpoints": 9}
    run = shop.train(settings, stop_after=4)
    run.run.sample_losses.write_bytes(run.run.sample_losses.read_bytes()[: 2 * 4 * 28])
    shop.train(settings, stop_after=9)
    assert "were not kept" in moro("samples run --step 3").err
    records, [late, *_] = read_records(run.run, 1, 9), samples_of_step(run.run, 9)
    assert before_they_were_trained(run.run, run.state, records, [late.sample]) == 2


def test_ctl_excludes_shows_the_price_of_going_back_and_refuses_what_is_no_training_row(shop, moro):
    (shop.folder / "rows.json").write_text(json.dumps(texts(8, length=40)))
    sources = [str(shop.folder / name) for name in ("data.jsonl", "rows.json")]
    with shop.running({"dataset.source": sources, "dataset.validation_ratio": 0.05}) as run:
        run.command("pause")
        held_out = json.loads(moro("status run --answers --json").out)["answers"][0]["answers"][0]
        for places, says in {
            "": "name the rows",
            "data.jsonl": "Write FILE:LINE",
            "data.jsonl:2 data.jsonl:77": "nearest begins on line 40",
            "other.jsonl:1": "none of the run's files",
            "rows.json:1": "as in rows.json:1:1",
            run.state.name_of((held_out["file"], held_out["line"], held_out["row"])): "held out for validation",
        }.items():
            assert says in moro(f"ctl run exclude {places}").err
        assert not run.ledger
        place = run.state.name_of(samples_of_step(run.run, 1)[0].place)
        answer = moro(f"ctl run exclude ./{place} --roll-back")
        assert "Back to step 0: " in answer.err and "Excluded 1 row from step 1 on" in answer.out
        assert run.state.excluded_rows == [place]


def test_a_row_is_named_by_as_much_of_its_path_as_tells_it_apart():
    files = ["/data/x/rows.json", "/data/y/rows.json", "/data/y/more.json"]
    assert [Origin(file, 1, 7).file_and_line(files) for file in files[1:]] == ["y/rows.json:1:7", "more.json:1:7"]


def test_a_setting_that_names_no_row_is_refused(shop):
    assert "dataset.exclude: data.jsonl:41: no sample" in shop.train({"dataset.exclude": "data.jsonl:41"}).log
