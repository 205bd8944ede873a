"""Scripts as users write them, each with and without healing, and the faults that a test puts in their way."""

import pytest
import torch
import transformers
from peft import LoraConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from moro_core import healed_steps, with_healing
from moro_core.run.commands import Command, send
from tests.support.models import build_model, byte_tokenizer
from tests.support.workshop import Record, text_of

STEPS = 12


def out_of_memory(*_):
    torch.empty(2**50)


def weights_of(model):
    return {name: value.detach().clone() for name, value in model.state_dict().items()}


def assert_same(one, other, tolerance=0.0):
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=tolerance)


class UsersScript:
    """`fault(script, size, output)` is called after the first layer of each training pass."""

    def __init__(self, folder, *, heals=True, fault=None, **options):
        self.run, self.heals, self.fault, self.options = Record(folder), heals, fault, options
        self.step = 0

    @property
    def weights(self):
        return weights_of(self.model)

    def send(self, *words):
        send(self.run.run, Command(words[0], list(words[1:])))

    def watch(self, layer, size_of):
        def after(_layer, _inputs, output):
            return self.fault(self, size_of(output), output) if self.fault else None

        layer.register_forward_hook(after)


class Classifier(UsersScript):
    def train(self, *, middle=nn.Identity, loss=None, form=tuple, poisoned=None, body=None, workers=0, **keywords):
        torch.manual_seed(0)
        images, labels = torch.randn(46, 1, 8, 8), torch.randint(3, (46,))
        if poisoned is not None:
            images[poisoned] = torch.nan
        layers = nn.Conv2d(1, 4, 3), middle(), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 3)
        self.model = model = nn.Sequential(*layers)
        self.watch(model[0], len)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 9], 0.5)

        def collate(rows):
            x, y = torch.utils.data.default_collate(rows)
            x = x + torch.randn_like(x) / 10
            return {tuple: (x, y), dict: {"x": x, "y": y, "names": list("abcdefgh")[: len(y)]}, torch.Tensor: x}[form]

        def loss_of(batch):
            if form is torch.Tensor:
                return model(batch).square().mean()
            x, y = (batch["x"], batch["y"]) if form is dict else batch
            return (loss or nn.functional.cross_entropy)(model(x), y)

        loader = DataLoader(TensorDataset(images, labels), 8, shuffle=True, collate_fn=collate, num_workers=workers)
        if self.heals:
            keywords |= {"epochs": 2, "run_dir": self.run.path, "also": [scheduler]} | self.options
            for done in healed_steps(model, optimizer, loader, loss_of, **keywords):
                scheduler.step()
                self.step = done.step
                if body:
                    body(self)
            return self
        for _ in range(2):
            for batch in loader:
                optimizer.zero_grad()
                loss_of(batch).backward()
                optimizer.step()
                scheduler.step()
        return self


class WithTrainer(UsersScript):
    kind, arguments = transformers.Trainer, transformers.TrainingArguments

    def train(self, *, body=None, resume=None, **choices):
        self.build(body=body, **choices)
        self.output = self.trainer.train(resume)
        return self

    def build(self, *, body=None, kind=None, args=None, rows=None, model=None, **keywords):
        script, self.heard = self, []

        class Listening(transformers.TrainerCallback):
            def on_train_begin(self, args, state, control, **_):
                script.heard.append(("begin", state.global_step))

            def on_step_end(self, args, state, control, **_):
                script.step = state.global_step
                script.heard.append(("step", script.step))
                if body:
                    body(script)

        usual = {"max_steps": STEPS, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "optim": "sgd"}
        usual |= {"learning_rate": 0.05, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "bf16": False}
        usual |= {"disable_tqdm": True, "report_to": []}
        model = model or build_model()
        self.watch(model.get_input_embeddings(), lambda output: output.shape[0] * output.shape[1])
        kind = kind or self.kind
        self.trainer = (with_healing(kind, **self.options) if self.heals else kind)(
            model=model,
            args=self.arguments(str(self.run.path), **usual | self.usual_arguments | (args or {})),
            callbacks=[Listening()],
            processing_class=byte_tokenizer(),
            **self.data(rows or [text_of(20 + 3 * (row % 9), row) for row in range(38)]) | keywords,
        )
        self.model = self.trainer.model
        return self

    @property
    def usual_arguments(self):
        return {}

    def data(self, texts):
        rows = [{"input_ids": ids, "labels": [-100] * 3 + ids[3:]} for ids in byte_tokenizer()(texts)["input_ids"]]
        collator = transformers.DataCollatorForSeq2Seq(byte_tokenizer())
        return {"train_dataset": rows, "eval_dataset": rows[:10], "data_collator": collator}

    def logged(self, key):
        return [each[key] for each in self.trainer.state.log_history if key in each]


class WithSFTTrainer(WithTrainer):
    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        trl = pytest.importorskip("trl")
        self.kind, self.arguments = trl.SFTTrainer, trl.SFTConfig

    @property
    def usual_arguments(self):
        return {"gradient_checkpointing": False, "max_length": None}

    def data(self, texts):
        transformers.set_seed(0)
        rows = pytest.importorskip("datasets").Dataset.from_dict({"text": texts})
        lora = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return {"train_dataset": rows, "eval_dataset": rows.take(10), "peft_config": lora}


def too_large(limit, *, phase="forward", steps=range(3, 6)):
    """Samples for the classifier, and tokens for a language model."""

    def fault(script, size, output):
        if size > limit and script.step + 1 in steps:
            if phase == "forward":
                out_of_memory()
            elif torch.is_grad_enabled():
                output = output if output.requires_grad else output.clone().requires_grad_()
                output.register_hook(out_of_memory)
                return output
        return None

    return fault


def not_finite_once(step):
    """At each attempt up to the first rollback, as weights that have gone wrong would be."""
    return lambda script, _, output: (
        output * torch.nan if script.step + 1 == step and not script.run.events("rollback") else None
    )


def once_at(step, action):
    done = []

    def body(script):
        if script.step == step and not done:
            done.append(True)
            action(script)

    return body
