"""`moro eval` and `moro chat`"""

import io
import json
import shutil
import signal
from types import SimpleNamespace

import pytest
import sacrebleu
import torch
import transformers

from moro_core.config.settings import Settings
from moro_core.evaluation import devices
from moro_core.model.generation import Generator
from moro_core.run import events
from moro_core.run.state import RunState
from tests.support.by_hand import Plain, questions
from tests.support.models import byte_tokenizer
from tests.support.nvml import Card, fake_nvml
from tests.support.reading import chat, jsonl
from tests.support.workshop import texts

UNSEEN = questions(9, first=500)


@pytest.fixture(autouse=True)
def _files(asking):
    (asking.folder / "unseen.jsonl").write_text(jsonl(*UNSEEN))
    (asking.folder / "general.jsonl").write_text(jsonl({"text": "A lime."}, {"prompt": "Say", "completion": "No"}))
    asking.settings |= {"evaluation.prompts": 0}


@pytest.fixture
def evaluate(moro):
    def run(flags=""):
        result = moro(f"eval run --json --general general.jsonl {flags}")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


def by_hand(folder, rows, tokens):
    model, references = Plain(folder), [row["completion"] for row in rows]
    answers, stops = zip(*(model.answer(row["prompt"], tokens=tokens) for row in rows), strict=True)
    loss, accuracy = model.loss_and_accuracy(rows)
    return {
        "loss": loss,
        "token_accuracy": accuracy,
        "exact_match": sum(map(str.__eq__, answers, references)) / len(rows),
        "chrf": sacrebleu.corpus_chrf(answers, [references]).score,
        "stop_rate": sum(stops) / len(rows),
    }


def assert_as_by_hand(figures, folder, rows, tokens):
    expected = by_hand(folder, rows, tokens)
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"adapter.type": "none"},
        {"adapter.bias": "all", "adapter.use_dora": True, "adapter.modules_to_save": ["lm_head"]},
    ],
    ids=["lora", "all-weights", "more-than-lora"],
)
def test_the_figures_are_those_of_plain_transformers(asking, evaluate, fluent_model, settings):
    run = asking.train(settings | {"training.max_steps": 15})
    result = evaluate("--data unseen.jsonl --step last")
    assert_as_by_hand(result["base"], fluent_model, UNSEEN, result["max_new_tokens"])
    assert_as_by_hand(result["tuned"], run.run.final, UNSEEN, result["max_new_tokens"])
    assert result["differences"]["loss"]["finding"] == "better" and not result["trained_on"]

    shutil.rmtree(run.run.final)  # which leaves the checkpoint
    assert evaluate("--data unseen.jsonl --step last") == result


def test_the_held_out_loss_is_the_runs_and_the_figures_reach_every_card(asking, moro):
    run = asking.train()
    card = run.run.final / "README.md"
    card.write_text(card.read_text() + "\nMy own words.\n")
    (asking.folder / "known.jsonl").write_text(jsonl(*texts(8)))
    flags = ("", "--limit 2", "--max-new-tokens 3 --general known.jsonl")
    report, on_two_rows, on_what_it_knew = (moro(f"eval run {each}").out for each in flags)
    assert "It takes 8 rows" in on_two_rows and "It has forgotten something" in on_what_it_knew
    validations = run.column("validation", "loss")
    assert f"Loss 8 {validations[0]:.3f} {validations[-1]:.3f}" in " ".join(report.split())
    assert "Gained most: data.jsonl line" in report
    assert "better by more than noise in: loss" in report and "General chat loss" in report
    assert moro("export run merged --merge").code == 0
    for text in (card.read_text(), (asking.folder / "merged" / "README.md").read_text()):
        assert text.count("## Evaluation") == 1 and f"| Loss | 8 | {validations[0]:.3f} |" in text
        assert "up to 11 tokens.\n" in text and "a fig" not in text and str(asking.folder) not in text
    assert card.read_text().endswith("My own words.\n")

    asking.train({"training.learning_rate": 1e-3}, resume=str(run.run.checkpoints / "step-000000"))
    assert moro("export run other").code == 0
    assert "## Evaluation" not in (asking.folder / "other" / "README.md").read_text()


def test_rows_that_were_trained_on_are_named(asking, evaluate, moro):
    run = asking.train({"dataset.validation_ratio": 0, "training.max_steps": 20})
    assert "--data FILE" in moro("eval run").err
    mixed = [UNSEEN[0], questions(80)[7], UNSEEN[1], {"prompt": questions(80)[9]["prompt"], "must_contain": "a"}]
    (asking.folder / "mixed.jsonl").write_text(jsonl(*mixed))
    assert [place["line"] for place in evaluate("--data mixed.jsonl")["trained_on"]] == [2, 4]
    assert "2 of these rows were also trained on" in moro("eval run --data mixed.jsonl").out

    (asking.folder / "near.jsonl").write_text(jsonl(questions(80)[7] | {"completion": "No"}))
    notes = evaluate("--data near.jsonl --general data.jsonl --limit 2")["notes"]
    assert "with another answer" in notes[0] and "Forgetting is measured on 2 rows" in notes[1]

    asking.write(questions(81))
    assert "unknown whether" in evaluate("--data mixed.jsonl")["notes"][0] and run.run.evaluations.is_dir()


def test_a_best_checkpoint_that_was_evaluated_early_has_its_figures_in_the_card(asking, evaluate):
    asking.train({"training.max_steps": 2, "training.learning_rate": 1e-3})
    evaluate()
    shutil.rmtree(asking.record().run.final)
    assert (
        "## Evaluation"
        in (asking.train({"training.max_steps": 2, "training.learning_rate": 1e-3}).run.final / "README.md").read_text()
    )


def test_a_row_that_fits_in_no_memory_is_named_and_the_others_are_measured(asking, evaluate, monkeypatch):
    asking.train({"training.max_steps": 1})
    (asking.folder / "long.jsonl").write_text(jsonl({"prompt": "plum " * 80, "completion": "a fig"}, *UNSEEN[:2]))
    look_up = torch.nn.Embedding.forward

    def with_little_memory(layer, ids):
        if ids.numel() > 300:
            torch.empty(2**60, dtype=torch.uint8)
        return look_up(layer, ids)

    monkeypatch.setattr(torch.nn.Embedding, "forward", with_little_memory)
    monkeypatch.setattr("moro_core.healing.ladder._SHORT_WAIT", ())
    result = evaluate("--data long.jsonl")
    assert [result["differences"][name]["rows"] for name in ("loss", "chrf")] == [3, 2]
    assert len(result["notes"]) == 2 and all("long.jsonl line 1" in note for note in result["notes"])


def test_checks_need_no_reference_and_any_kind_of_file(asking, evaluate, moro):
    asking.train()
    rows = [
        "My checks",
        "",
        "Question;Must Contain;must-not-contain;MUST_MATCH",
        "fig 1;a ;;",
        "fig 2;;a ;",
        "fig 3;;;^a \\w+$",
        "fig 4;;;",
    ]
    (asking.folder / "checks.csv").write_text("\r\n".join(rows))
    result = evaluate("--data checks.csv")
    assert [each["tuned"]["failed_checks"] for each in result["answers"]] == [[], ["contains “a ”"], [], []]
    assert result["tuned"]["checks_passed"] == pytest.approx(2 / 3) and result["tuned"]["loss"] is None

    (asking.folder / "bad.jsonl").write_text(jsonl(UNSEEN[0], chat(("user", "Hi"), must_match="(")))
    refusal = moro("eval run --data bad.jsonl")
    assert refusal.code == 2 and "bad.jsonl, line 2: must_match is not a regular expression" in refusal.err


def test_json_and_tool_calls_are_measured_where_the_reference_has_them(asking, evaluate):
    call = {"role": "assistant", "tool_calls": [{"name": "pick", "arguments": {"fruit": "fig"}}]}
    asking.train({"training.max_steps": 1})
    log = chat(("user", "Pick"), call, ("tool", "ripe"), ("assistant", "Done"))
    rows = [chat(("user", "Pick"), call), log, chat(("user", "List"), ("assistant", '["fig"]')), *UNSEEN[:2]]
    (asking.folder / "kinds.jsonl").write_text(jsonl(*rows))
    differences = evaluate("--data kinds.jsonl --max-new-tokens 2")["differences"]
    assert [differences[name]["rows"] for name in ("right_tool_call", "valid_json", "chrf")] == [2, 1, 5]


def test_an_oom_is_healed_and_an_interrupt_keeps_what_is_done(asking, evaluate, moro, monkeypatch):
    asking.train({"training.max_steps": 15, "healing.enabled": False})
    (asking.folder / "many.jsonl").write_text(jsonl(*questions(20, first=500)))
    calm, generate, complete = (
        evaluate("--data many.jsonl --limit 16"),
        transformers.GenerationMixin.generate,
        Generator.complete,
    )

    def with_little_memory(model, *, input_ids, **options):
        if len(input_ids) > 8:
            torch.empty(2**60, dtype=torch.uint8)
        return generate(model, input_ids=input_ids, **options)

    def interrupted_in_the_second_batch(generator, prompts, *others):
        if "516" in "".join(map(generator.text, prompts)):
            signal.raise_signal(signal.SIGINT)
        return complete(generator, prompts, *others)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", with_little_memory)
    monkeypatch.setattr(Generator, "complete", interrupted_in_the_second_batch)
    stopped = moro("eval run --json --data many.jsonl")
    result = json.loads(stopped.out)
    assert stopped.code == 75 and "[HEAL] Level 2" in stopped.err
    assert (result["interrupted"], result["rows"], result["answers"]) == (True, 16, calm["answers"])


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--data nothing.jsonl", "nothing.jsonl"),
        ("--data a --data b", "more than once"),
        ("--model ./gone", "has moved"),
        ("--step 7", "no checkpoint of that step"),
        ("--set project.seed=1", "only these can differ"),
        ("--set memory.vram_gb=0.1", "Free some memory"),
        ("--set dataset.source=unseen.jsonl", "has changed since it was trained"),
    ],
)
def test_bad_input_is_refused(asking, moro, flags, says):
    asking.train({"training.max_steps": 1})
    refusal = moro(f"eval run {flags}")
    assert (refusal.code, refusal.out) == (2, "") and says in refusal.err


def test_chat_prints_only_the_answer_of_a_live_run_or_its_base(asking, moro, fluent_model):
    with asking.running({"dataset.system_prompt": "Brief", "training.eval_steps": 10**6}) as run:
        run.command("pause")
        run.command("checkpoint")
        tuned, base = (moro(f"chat run --prompt fig? --max-new-tokens 9 {flag}").out for flag in ("", "--base"))
        assert moro("export run now").code == 0
    assert tuned.strip() == Plain(asking.folder / "now").answer("fig?", tokens=9, system="Brief")[0]
    assert base.strip() == Plain(fluent_model).answer("fig?", tokens=9, system="Brief")[0]


def test_a_chat_keeps_its_turns_and_switches_models(asking, moro, fluent_model, monkeypatch):
    tuned, base = Plain(asking.train().run.final), Plain(fluent_model)
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("fig 1\nlime\n/base\n/retry\n/clear\n/what\n/system Brief\nplum\\\npear\n")
    )
    talk = moro("chat run --max-new-tokens 9")
    first = tuned.answer("fig 1", tokens=9)[0]
    answers = [each.answer("fig 1", first, "lime", tokens=9)[0] for each in (tuned, base)]
    last = base.answer("plum\npear", tokens=9, system="Brief")[0]
    assert [line.strip() for line in talk.out.splitlines()] == [first, *answers, last]
    assert talk.code == 0 and "/retry" in talk.err


def test_a_base_model_without_a_template_is_prompted_as_it_was_trained(asking, moro, fluent_model):
    base = shutil.copytree(fluent_model, asking.folder / "base", ignore=shutil.ignore_patterns("*.jinja"))
    asking.train({"model.name": str(base)})
    prompt = torch.tensor([byte_tokenizer().encode("fig?\n")])
    written = Plain(asking.record().run.final).model.generate(input_ids=prompt, max_new_tokens=9)[0, 5:]
    assert (
        moro("chat run --prompt fig? --max-new-tokens 9").out.strip()
        == byte_tokenizer().decode(written, skip_special_tokens=True).strip()
    )


@pytest.mark.parametrize(
    ("peak_mb", "cards", "chosen"),
    [(6000, 1, "cuda:0"), (11000, 1, "cpu"), (11000, 2, "cuda:1"), (None, 1, "cpu")],
)
def test_beside_a_live_run_a_card_is_used_only_with_room_beyond_the_peak(monkeypatch, peak_mb, cards, chosen):
    fake_nvml(monkeypatch, Card(0, used_mb=3000), Card(1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index))
    sizes = {
        "total_mb": 16376,
        "others_mb": 0,
        "declared_mb": None,
        "margin_mb": 1024,
        "usable_mb": 15352,
        "used_mb": 0,
    }
    live = RunState(budget=events.Budget(device="RTX 4080", label="VRAM", gpu="GPU-0", **sizes))
    if peak_mb:
        live.apply(
            events.Step(step=1, loss=1, lr=1, grad_norm=1, tokens=1, target_tokens=1, seconds=1, memory_mb=peak_mb)
        )
    settings = Settings.model_validate({"model": {"name": "a"}, "dataset": {"source": "b"}})
    device, budget = devices.device_for(settings, live, weights_mb=2000)
    assert str(device) == chosen
    if chosen == "cuda:0":
        assert budget.declared_mb <= 15352 - peak_mb
