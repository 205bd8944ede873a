"""What a user would write to judge a model with plain transformers."""

import peft
import torch
import transformers

from tests.support.workshop import WORDS


def questions(count, first=0):
    """A tiny model learns within a few steps to answer these, and to stop."""
    return [
        {"prompt": f"{WORDS[row % 8]} {'?' * (row % 3)}{row}", "completion": "a fig" if row % 4 else "a pear"}
        for row in range(first, first + count)
    ]


class Plain:
    def __init__(self, folder):
        is_adapter = (folder / "adapter_config.json").exists()
        loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def prompt(self, *texts, system=None):
        roles = ["user", "assistant"] * len(texts)
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        messages = [{"role": "system", "content": system}, *messages] if system else messages
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def answer(self, *texts, tokens, system=None):
        """Return the greedy answer, and whether it has stopped."""
        prompt = self.prompt(*texts, system=system)
        written = self.model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=tokens, do_sample=False)
        ids = written[0, len(prompt) :].tolist()
        has_stopped = ids[-1] == self.tokenizer.eos_token_id
        return self.tokenizer.decode(ids[:-1] if has_stopped else ids).strip(), has_stopped

    @torch.no_grad()
    def loss_and_accuracy(self, rows):
        logits, targets = [], []
        for row in rows:
            prompt, answer = self.prompt(row["prompt"]), self.tokenizer.encode(row["completion"] + "<|im_end|>")
            logits.append(self.model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1])
            targets += answer
        logits, targets = torch.cat(logits), torch.tensor(targets)
        return float(torch.nn.functional.cross_entropy(logits, targets)), float(
            (logits.argmax(-1) == targets).mean(dtype=float)
        )
