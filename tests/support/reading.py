"""Reading a data file, and showing which of its tokens are trained."""

import json
import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from moro_core.config.settings import DatasetSettings
from moro_core.data.corpus import Corpus
from moro_core.data.survey import checked_survey
from moro_core.run.progress import Progress
from tests.support.models import byte_tokenizer

_TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_END_TOKENS = ("<|eot_id|>", "<end_of_turn>", "<|im_end|>", "<|return|>", "<｜end▁of▁sentence｜>")
_SPECIAL = re.compile(
    r'<[|｜][\w▁"]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>'
)


def published_templates():
    return sorted(path.stem for path in _TEMPLATES.glob("*.jinja"))


def published_tokenizer(name):
    """One token for each byte and each tag, with a chat template that TRL ships."""
    template = (_TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(template, bos_token="<s>")
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(_SPECIAL.findall(template)))})
    tokenizer.add_special_tokens({"eos_token": next((each for each in _END_TOKENS if each in template), "</s>")})
    return tokenizer


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def chat(*turns, **columns):
    """A turn is a message, or a role and its content."""
    messages = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]
    return {"messages": messages, **columns}


class Reading:
    def __init__(self, source, tokenizer=None, objective="sft", **options):
        sources = list(map(str, source)) if isinstance(source, list) else str(source)
        self.tokenizer = tokenizer or byte_tokenizer()
        dataset = DatasetSettings(**{"source": sources, "validation_ratio": 0} | options)
        self.survey = checked_survey(dataset, objective, Progress(lambda _: None))
        self.corpus = Corpus.read(self.survey, dataset, self.tokenizer, 42, Progress(lambda _: None))
        self.skips = [f"{skip.origin.brief}: {skip.reason}" for skip in self.corpus.skips]
        self.remarks = "\n".join(self.corpus.remarks)

    def marked(self, index=0, *, rejected=False):
        """The sample's text, with what is trained in brackets."""
        sample, text = (self.corpus.store.rejected if rejected else self.corpus.sample)(index), ""
        for trained, run in groupby(zip(sample.ids, sample.targets, strict=True), key=lambda pair: pair[1]):
            words = self.tokenizer.decode([token for token, _ in run])
            text += f"⟦{words}⟧" if trained else words
        return text

    def learned(self, index=0):
        return re.findall("⟦(.*?)⟧", self.marked(index), re.DOTALL)

    @property
    def samples(self):
        return [self.marked(index) for index in self.corpus.kept]

    @property
    def lines(self):
        return [self.corpus.origin(index).line for index in self.corpus.kept]


def read(folder, content, name="data.jsonl", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Reading(folder / name, **options)
