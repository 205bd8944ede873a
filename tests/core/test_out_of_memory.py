"""Levels 1 to 4 on real models."""

import itertools
import shutil

import pytest
import torch

from moro_core.data.corpus import SampleOrder
from moro_core.engine.audit import Auditor
from moro_core.healing import ladder
from moro_core.model.language_model import LanguageModel
from moro_core.model.rungs import ExactRungs
from tests.support.disk import small_disk
from tests.support.limits import train_under_rlimit, train_within, train_without_heap_holes
from tests.support.models import write_model
from tests.support.workshop import assert_same_gradients, assert_same_training, assert_same_weights, text_of, texts

ROOM_MB = 380


def with_long_rows(shop, model, lengths_by_step, steps=6):
    """Returns the line of each long row."""
    shop.settings |= {"model.name": str(model), "adapter.type": "none", "training.batch_size": 4}
    shop.settings["training.micro_batch_tokens"] = 2**20  # as on a GPU, so that a long row has company to be split from
    rows, order = texts(8 * steps), SampleOrder({1: torch.arange(8 * steps).numpy()}, 42, 8)
    for step, length in lengths_by_step.items():
        rows[order.at(step)[0]] = {"text": text_of(length)}
    shop.write(rows)
    return [order.at(step)[0] + 1 for step in lengths_by_step]


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def fail_when(monkeypatch, condition, fail=lambda loss: out_of_memory(), method="losses"):
    """`condition` sees the number of the micro-batch, counted from 1, and its rows."""
    real, calls = getattr(LanguageModel, method), []
    monkeypatch.setattr(Auditor, "calibrate", lambda *_: None)  # its micro-batches would shift the count

    def loss(self, rows):
        calls.append(len(rows))
        value = real(self, rows)
        if condition(len(calls), rows):
            fail(self)
        return value

    monkeypatch.setattr(LanguageModel, method, loss)


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(ladder, "_SHORT_WAIT", (0.01,))
    monkeypatch.setattr(ladder, "_LONG_WAITS", (0.01,) * 5)


def test_a_run_pushed_through_levels_1_to_3_matches_the_unlimited_run(any_shop, wide_model):
    with_long_rows(any_shop, wide_model, {2: 2400, 4: 700})
    limited = train_within(any_shop, ROOM_MB)
    assert_same_training(limited, any_shop.train())
    assert limited.levels == {1, 2, 3}
    assert not any(limited.column("oom", "injected")) and not limited.events("rollback")
    assert max(limited.column("step", "memory_mb")) <= limited.events("budget")[-1]["usable_mb"] + 32
    assert limited.log.endswith("[SUCCESS] Full training finished with 0 data loss\n")

    plans = [(step["micro_batch"], step["recompute"]) for step in limited.events("step")]
    assert plans[1] == (1, "on")
    assert plans[0] == plans[2] == plans[5] == (4, "off"), "only the steps that need a remedy pay for it"


def test_long_rows_are_foreseen_and_checkpointed_only_as_far_as_they_need(any_shop, wide_model):
    with_long_rows(any_shop, wide_model, {1: 1000, 3: 2400, 5: 2400})
    limited = train_without_heap_holes(any_shop, ROOM_MB)
    assert_same_training(limited, any_shop.train())
    assert not limited.events("oom") and all(limited.column("heal", "foreseen"))
    recomputed = limited.events("heal", level=3)
    assert [heal["step"] for heal in recomputed] == [3, 5]
    assert all(0 < heal["layers"] < 6 for heal in recomputed)


def test_a_resumed_run_foresees_from_what_it_had_measured(shop, wide_model):
    with_long_rows(shop, wide_model, {1: 1000, 3: 2400})
    train_without_heap_holes(shop, ROOM_MB, {"training.max_steps": 2})
    shutil.rmtree(shop.record("limited-warm-up").path)
    resumed = train_without_heap_holes(shop, ROOM_MB, {"training.max_steps": 3})
    assert resumed.column("ready", "step") == [0, 2]
    assert not resumed.events("oom") and resumed.events("heal", step=3, foreseen=True)


def test_a_real_allocator_failure_heals_and_holes_in_the_heap_cost_no_clamp(shop, wide_model):
    """The long row needs 480 MB in a plain pass and 100 MB recomputed, or 350 MB with the holes."""
    with_long_rows(shop, wide_model, {3: 2400}, steps=4)
    limited = train_under_rlimit(shop, 240)
    assert_same_training(limited, shop.train())
    assert "DefaultCPUAllocator" in limited.events("oom")[0]["message"]


def test_a_failure_in_the_middle_of_backward_leaves_no_partial_gradient(any_shop, monkeypatch):
    any_shop.settings["adapter.type"] = "none"
    clean, partial = any_shop.train(name="clean"), []

    def fail_once_in_backward(model):
        def hook(_gradient):
            handle.remove()
            partial.append(model.module.lm_head.weight.grad is not None)
            out_of_memory()

        handle = model.module.model.layers[0].mlp.down_proj.weight.register_hook(hook)

    fail_when(monkeypatch, lambda call, _: call == 6, fail_once_in_backward)
    healed = any_shop.train()
    assert partial == [True]
    assert [(oom["step"], oom["phase"]) for oom in healed.events("oom")] == [(3, "backward")]
    assert_same_training(healed, clean)
    assert healed.column("step", "grad_norm") == pytest.approx(clean.column("step", "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("save_steps", [2, 100])
def test_a_failure_inside_the_optimizer_update_ends_with_the_same_weights(any_shop, monkeypatch, save_steps):
    any_shop.settings |= {"training.save_steps": save_steps, "healing.certify_after": 1}
    clean, real, updates = any_shop.train(name="clean"), torch.optim.AdamW.step, []

    def update_half_and_fail(self):
        updates.append(self)
        if len(updates) != 7:
            return real(self)
        for weight in self.param_groups[0]["params"][::2]:
            weight.grad = None
        real(self)
        return out_of_memory()

    monkeypatch.setattr(torch.optim.AdamW, "step", update_half_and_fail)
    healed = any_shop.train()
    assert healed.column("oom", "phase") == ["optimizer"]
    assert [(each["to_step"], each["lr_scale"]) for each in healed.events("rollback")] == [(4 * (save_steps == 2), 1)]
    assert_same_weights(healed, clean)


def test_a_row_that_checkpointing_cannot_fit_is_trained_whole_on_the_exact_rungs(any_shop, wide_model):
    with_long_rows(any_shop, wide_model, {2: 4000}, steps=3)
    limited = train_within(any_shop, ROOM_MB / 3)
    assert_same_gradients(limited, any_shop.train())
    climbed = [heal["rung"] for heal in limited.events("heal", level=3)]
    assert climbed[-1] in {"tiles", "chunks"} and "offload" in climbed
    rungs = [(step["recompute"], step["rung"]) for step in limited.events("step")]
    assert rungs == [("off", None), ("offload", climbed[-1]), ("off", None)]
    assert limited.log.endswith("0 data loss\n")


def test_a_nearly_full_disk_is_left_alone_and_the_next_rung_is_taken(shop, wide_model, monkeypatch, tmp_path):
    with_long_rows(shop, wide_model, {1: 3000}, steps=1)
    with small_disk(tmp_path / "disk", 200) as disk:
        monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
        limited = train_within(shop, ROOM_MB / 4)
    assert limited.events("step")[0]["rung"] in {"tiles", "chunks"} and limited.log.endswith("0 data loss\n")
    assert limited.log.count("Nothing more can be offloaded") == 1


def test_a_rung_that_is_wrong_for_the_model_is_passed_over_with_one_notice(shop, monkeypatch, short_waits):
    shape = {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2}
    shop.settings |= {"model.name": str(write_model(shop.folder / "model", kind="lfm2", **shape))}
    shop.settings |= {"training.max_steps": 3, "dataset.validation_ratio": 0.1}
    clean, switch, modes = shop.train(name="clean"), ExactRungs.switch, []
    monkeypatch.setattr(ExactRungs, "switch", lambda *given: (switch(*given), modes.append(given[1])))
    for method in ("losses", "row_losses"):
        fail_when(monkeypatch, lambda *_: modes[-1] != "streaming", method=method)
    healed = shop.train()
    assert_same_gradients(healed, clean)
    assert healed.column("validation", "loss") == pytest.approx(clean.column("validation", "loss"), abs=1e-5)
    assert set(healed.column("heal", "rung")) == {None, "checkpointing", "offload", "tiles", "streaming"}
    assert healed.log.count("Level 3 passes over layers in chunks") == 1


def test_a_sample_that_cannot_fit_is_trained_whole_in_windows(any_shop, wide_model, tiny_model):
    [line] = with_long_rows(any_shop, wide_model, {2: 8000}, steps=3)
    limited = train_within(any_shop, ROOM_MB / 2, {"healing.exact_rungs": False})
    assert not {"tiles", "chunks"} & set(limited.column("heal", "rung"))
    assert limited.levels == {1, 2, 3, 4}
    unlimited = any_shop.train(
        {"model.name": str(tiny_model), "training.batch_size": 1, "training.gradient_accumulation_steps": 8}
    )
    assert limited.column("step", "target_tokens") == unlimited.column("step", "target_tokens")
    [entry] = limited.ledger
    assert (entry["file"], entry["line"], entry["action"]) == (str(any_shop.folder / "data.jsonl"), line, "window")
    assert (limited.finished["samples_clamped"], limited.finished["tokens_dropped"]) == (1, 0)
    assert "1 sample clamped" in limited.log.splitlines()[-1]
    assert "0 data loss" not in limited.log


def test_truncation_counts_what_it_cut(any_shop, wide_model):
    with_long_rows(any_shop, wide_model, {2: 8000}, steps=3)
    limited = train_within(any_shop, ROOM_MB / 2, {"healing.clamp": "truncate", "healing.exact_rungs": False})
    cut = 8001 - limited.events("ready")[0]["clamp_length"]
    assert limited.finished["tokens_dropped"] == limited.ledger[0]["tokens_dropped"] == cut
    assert f"1 sample clamped, {cut:,} tokens dropped" in limited.log.splitlines()[-1]


def test_a_passing_failure_never_leads_to_a_clamp(shop, monkeypatch, short_waits):
    clean = shop.train(name="clean")
    fail_when(monkeypatch, lambda call, _: 15 <= call < 21)
    healed = shop.train()
    assert_same_training(healed, clean)
    assert healed.levels == {1, 2, 3}
    assert healed.column("step", "micro_batch")[-1] == 2


def test_when_nothing_fits_the_run_gives_up_and_keeps_its_steps(shop, monkeypatch, short_waits):
    fail_when(monkeypatch, lambda call, _: call > 6)
    run = shop.train()
    assert (run.finished["status"], run.finished["exit_code"]) == ("gave_up", 3)
    assert "--vram" in run.finished["message"]
    assert (run.checkpoints, run.ledger) == ([0, 3], [])


def test_an_automatic_batch_that_is_cut_to_the_budget_is_healed_once(shop, monkeypatch):
    shop.write(texts(64))
    shop.settings |= {"training.batch_size": "auto", "training.gradient_accumulation_steps": 4}
    shop.settings["training.micro_batch_tokens"] = 8192
    fail_when(monkeypatch, lambda _, rows: len(rows) > 12)
    healed = shop.train()
    assert [heal["micro_batch"] for heal in healed.events("heal", level=2)] == [[16, 8]]
    assert healed.column("step", "micro_batch") == [8] * 4


def test_evaluation_heals_too(shop, monkeypatch):
    shop.settings["dataset.validation_ratio"] = 0.2
    clean = shop.train(name="clean")
    fail_when(monkeypatch, lambda _, rows: len(rows) > 1, method="row_losses")
    healed = shop.train()
    assert set(healed.column("oom", "phase")) == {"evaluation"}
    assert healed.column("validation", "loss") == pytest.approx(clean.column("validation", "loss"), abs=1e-5)


def test_an_error_that_is_no_shortage_is_not_retried(shop, monkeypatch):
    fail_when(monkeypatch, lambda call, _: call == 5, lambda _: torch.zeros(2) + torch.zeros(3))
    run = shop.train()
    assert (run.finished["status"], run.finished["exit_code"], run.levels) == ("crashed", 1, set())
    assert "Traceback" in run.run.crash_report.read_text()
    assert run.checkpoints == [0, 2]


def test_rows_over_the_length_limit_are_in_the_ledger(shop):
    shop.write([*texts(7), {"text": text_of(200)}])
    run = shop.train({"dataset.max_seq_length": 64, "training.epochs": 2})
    assert [(entry["line"], entry["clamp_length"]) for entry in run.ledger] == [(8, 64)] * 2
    assert run.finished["samples_clamped"] == 1


def test_the_oom_drill_says_that_it_is_one_and_changes_nothing(any_shop):
    drilled = any_shop.train(inject=["oom@3"])
    assert_same_training(drilled, any_shop.train(name="clean"))
    assert [(oom["step"], oom["injected"]) for oom in drilled.events("oom")] == [(3, True)]
    assert all(drilled.column("heal", "injected"))


def test_switching_activation_checkpointing_leaks_no_hook_and_keeps_the_training(shop, monkeypatch):
    clean, hooks = shop.train(name="clean"), []

    def needs_checkpointing(model):
        hooks.append(len(model.module.get_input_embeddings()._forward_hooks))
        if not model.module.get_base_model().model.layers[0].gradient_checkpointing:
            out_of_memory()

    fail_when(monkeypatch, lambda _, rows: max(map(len, rows)) == 31, needs_checkpointing)
    healed = shop.train()
    assert_same_training(healed, clean)
    assert healed.column("step", "recompute").count("on") > 1
    assert set(hooks) == {0}


def test_a_failure_before_the_optimizer_moves_reloads_nothing(shop, monkeypatch):
    clean, real, calls = shop.train(name="clean"), torch.nn.utils.get_total_norm, itertools.count(1)
    monkeypatch.setattr(
        torch.nn.utils, "get_total_norm", lambda each: out_of_memory() if next(calls) == 5 else real(each)
    )
    healed = shop.train()
    assert (healed.column("oom", "step"), healed.events("rollback")) == ([5], [])
    assert_same_weights(healed, clean)


def test_a_clamped_validation_sample_is_in_the_ledger_once(shop):
    shop.write([{"text": text_of(90, row)} for row in range(10)])
    run = shop.train({"dataset.max_seq_length": 64, "dataset.validation_ratio": 0.2, "training.eval_steps": 1})
    assert sum("validation" in entry["reason"] for entry in run.ledger) == 2
    assert run.finished["samples_clamped"] == 10


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("can't start new thread"), SystemError("error return without exception set")]
)
def test_memory_that_runs_out_between_passes_calls_for_a_new_process_and_is_no_bug(shop, monkeypatch, error):
    def run_out(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("moro_core.engine.divergence.Recovery.note_healthy", run_out)
        run = shop.train()
    assert run.finished["restartable"] and run.finished["message"].startswith("Memory ran out")
    assert shop.train().losses == shop.train(name="calm").losses
