"""Runs whose frozen layers are streamed from the start."""

import json
from types import SimpleNamespace

import pytest
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.host import HostMemory, resident_mb
from moro_core.evaluation.devices import form_that_fits
from moro_core.model.source import ModelSource
from moro_core.run.state import RunState
from tests.support.disk import small_disk
from tests.support.limits import train_beside_the_process
from tests.support.models import build_model, write_model
from tests.support.workshop import assert_same_training, assert_same_weights

STREAMED = {"model.offload": True, "training.micro_batch_tokens": 1024}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("models"), {"num_hidden_layers": 5, "hidden_size": 64}
    heavy = build_model(num_hidden_layers=24, hidden_size=256, intermediate_size=4096).bfloat16()
    return {
        "fp32": str(write_model(folder / "fp32", **shape)),
        "bf16": str(write_model(folder / "bf16", build_model(**shape).bfloat16())),
        "312 MB": str(write_model(folder / "heavy", heavy)),
    }


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        ("fp32", {"model.special_tokens": ["<new>"]}),
        ("bf16", {"adapter.use_dora": True, "training.gradient_checkpointing": True}),
        ("bf16", {"model.quantization": "nf4"}),
    ],
    ids=["from its own files", "converted, with DoRA", "QLoRA"],
)
def test_streaming_changes_no_bit_and_may_be_switched_at_a_resume(any_shop, models, stored, settings):
    any_shop.settings |= {"model.name": models[stored], "training.max_steps": 4, "dataset.validation_ratio": 0.1}
    any_shop.settings |= settings
    plain = any_shop.train(name="plain")
    streamed = any_shop.train(STREAMED, stop_after=2)
    [heal] = streamed.events("heal")
    assert (heal["level"], heal["rung"], heal["layers"]) == (3, "streaming", 4)
    assert streamed.column("ready", "streamed_layers") == [4]
    assert_same_weights(any_shop.train(), plain)
    assert streamed.column("validation", "loss") == plain.column("validation", "loss")


def test_a_model_that_is_larger_than_the_budget_is_never_resident_and_streams_as_few_layers_as_it_must(shop, models):
    shop.settings |= {"training.batch_size": 1, "training.gradient_accumulation_steps": 1, "health.audit_share": 0}
    shop.settings |= {"model.name": models["312 MB"], "training.max_steps": 1, "adapter.target_modules": ["v_proj"]}
    limited, growth_mb = train_beside_the_process(shop, 300)
    assert_same_training(limited, shop.train())
    assert limited.log.endswith("0 data loss\n")
    assert growth_mb < 300, "from the start of loading on"
    assert 8 < limited.events("ready")[0]["streamed_layers"] < 23


def test_without_offload_such_a_model_is_refused_with_the_setting(shop, models, moro):
    shop.config({"model.name": models["312 MB"], "model.offload": False})
    result = moro("train --vram 1.25")
    assert result.code == 2 and "set model.offload to auto" in result.out + result.err


def test_weights_in_their_stored_precision_need_no_disk_and_others_say_so(shop, models, monkeypatch, tmp_path):
    shop.settings |= STREAMED | {"training.max_steps": 1}
    with small_disk(tmp_path / "disk", 20) as disk:
        monkeypatch.setenv("XDG_CACHE_HOME", str(disk))
        own = shop.train({"model.name": models["fp32"]}, name="own")
        assert own.finished["status"] == "done" and own.column("ready", "streamed_layers") == [4]
        converted = shop.train({"model.name": models["bf16"]})
    assert converted.finished["exit_code"] == 2 and "XDG_CACHE_HOME" in converted.finished["message"]


def test_what_cannot_be_streamed_trains_with_a_warning(shop, models):
    run = shop.train(STREAMED | {"model.name": models["fp32"], "adapter.type": "none", "training.max_steps": 1})
    assert run.finished["status"] == "done" and "model.offload has no effect" in run.log


def test_an_evaluation_streams_where_the_weights_alone_would_just_fit(shop, models):
    settings = shop.job({"model.name": models["312 MB"], "adapter.target_modules": ["v_proj"]}).settings
    chosen, source = SimpleNamespace(settings=settings, precision="fp32", state=RunState()), ModelSource(settings)

    def streamed_with(room_mb):
        HostMemory(MemorySettings()).flush()
        memory = HostMemory(MemorySettings(vram_gb=(resident_mb() + room_mb) / 1024, safety_margin_mb=0))
        return form_that_fits(chosen, source, memory)[1]

    assert streamed_with(1000) == 0 < streamed_with(340)


def test_an_evaluation_with_streamed_layers_has_the_same_figures(shop, models, moro, monkeypatch):
    shop.train({"model.name": models["bf16"], "dataset.validation_ratio": 0.1, "training.max_steps": 2})
    whole = json.loads(moro("eval runs/run --json").out)
    monkeypatch.setattr("moro_core.evaluation.devices.form_that_fits", lambda *_: (torch.float32, 4))
    streamed = json.loads(moro("eval runs/run --json").out)
    assert (streamed["base"], streamed["tuned"]) == (whole["base"], whole["tuned"])
