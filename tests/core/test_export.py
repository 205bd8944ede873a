"""`moro export`"""

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from tests.support.models import write_family, write_model
from tests.support.workshop import texts

WORDS = torch.arange(40, 60)[None]


@pytest.fixture(autouse=True)
def _learn_quickly(shop):
    shop.settings |= {"training.learning_rate": 1e-2, "training.max_steps": 4, "training.lr_scheduler": "constant"}


@torch.no_grad()
def logits(folder):
    is_adapter = (folder / "adapter_config.json").exists()
    loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder).eval()(input_ids=WORDS).logits


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("mixtral", {}),
        ("llama", {"model.quantization": "nf4"}),
        ("gpt2", {"adapter.bias": "all"}),
        ("gpt2", {"adapter.target_modules": ["c_attn", "lm_head"]}),
    ],
    ids=["llama", "experts", "nf4", "biases", "tied-head"],
)
def test_a_merged_model_computes_what_its_adapter_does(shop, moro, family, settings):
    base = write_family(shop.folder / family, family)
    run = shop.train(settings | {"model.name": str(base)})
    assert moro("export run merged --merge").code == 0
    merged = shop.folder / "merged"
    assert not (merged / "adapter_config.json").exists()
    assert len({path.stat().st_mode for path in merged.iterdir()}) == 1
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template
    torch.testing.assert_close(logits(merged), logits(run.run.final), atol=1e-4, rtol=0)
    assert (logits(merged) - logits(base)).abs().max() > 0.01


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_an_unfinished_run_gives_its_newest_intact_checkpoint(shop, moro, adapter):
    shop.settings |= {"adapter.type": adapter, "training.warmup_ratio": 0, "training.save_steps": 1}
    short = shop.train({"training.max_steps": 2}, "short")
    run = shop.train(stop_after=3)
    (run.run.checkpoints / "step-000003" / "state.json").write_text("{}")
    assert "of step 2 of 4" in moro("export run out").out
    torch.testing.assert_close(load_file(next((shop.folder / "out").glob("*.safetensors"))), short.weights)
    assert "The run is unfinished" in (shop.folder / "out" / "README.md").read_text()


def test_the_card_tells_what_the_ledger_does_and_gives_away_no_path_or_row(shop, moro):
    shop.write([*texts(15), {"text": "fig " * 30}, {"messages": [{"role": "Dr. Secret", "content": "a"}]}])
    run = shop.train({"dataset.max_seq_length": 64, "project.name": "a|b <i>"}, inject=["nan@2"])
    assert moro("export run out").code == 0
    card = (shop.folder / "out" / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "peft"
    [checksum] = run.events("ready")[0]["fingerprints"].values()
    for words in (checksum, "1 sample clamped, 1 sample skipped", "| data.jsonl | 17 |", "Roll back: 1 time"):
        assert words in card
    assert "# a\\|b \\<i\\>" in card
    assert str(shop.folder.parent) not in card and "Secret" not in card
    assert card == (run.run.final / "README.md").read_text()
    torch.testing.assert_close(logits(shop.folder / "out"), logits(run.run.final))


def test_nothing_is_replaced_and_nothing_is_merged_into_another_model(shop, moro):
    base = write_model(shop.folder / "base")
    shop.train({"model.name": str(base)})
    assert "not an empty folder" in moro("export run base").err
    base.rename(shop.folder / "moved")
    write_model(base, seed=1)
    refused = moro("export run out --merge")
    assert (refused.code, (shop.folder / "out").exists()) == (2, False)
    assert "does not have the weights" in refused.err
    assert moro("export run out --merge --model moved").code == 0
    assert moro("export run adapter --model moved").code == 0
    torch.testing.assert_close(logits(shop.folder / "adapter"), logits(shop.folder / "out"), atol=1e-4, rtol=0)
