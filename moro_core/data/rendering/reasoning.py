"""The tags in which models write their reasoning, inside an answer."""

import re
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Tags:
    """What stands before and after reasoning, with the line breaks that are usual there."""

    opening: str
    closing: str

    def around(self, reasoning: str) -> str:
        return f"{self.opening}{reasoning.strip()}{self.closing}" if reasoning else ""

    def written_after(self, prompt: str, reasoning: str) -> str:
        """Return what a model writes before its answer, given a prompt that may have opened the tags already."""
        if prompt.endswith(self.opening):
            return reasoning.strip() + self.closing
        if prompt.rstrip().endswith(self.opening.strip()):
            return reasoning.strip() + self.closing.strip()
        return self.around(reasoning)

    def without_trailing_ones(self, prompt: str) -> str:
        for tag in (self.closing.strip(), self.opening.strip()):
            if prompt.rstrip().endswith(tag):
                prompt = prompt[: prompt.rindex(tag)]
        return prompt

    def past_empty_ones(self, text: str, start: int = 0, end: int = sys.maxsize) -> int:
        """Return where a text goes on after any space at `start`, and after either tag or both with nothing between."""
        opening, closing = re.escape(self.opening.strip()), re.escape(self.closing.strip())
        found = re.compile(rf"\s*({opening}\s*)?({closing}\s*)?").match(text, start, end)
        return found.end() if found else start


THINK_TAGS = Tags("<think>\n", "\n</think>\n\n")
_KNOWN_TAGS = (
    Tags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    THINK_TAGS,
)


def tags_of(template: str) -> Tags | None:
    """Return the tags that a chat template's source speaks of, if any."""
    used = (tags for tags in _KNOWN_TAGS if tags.opening.strip() in template or tags.closing.strip() in template)
    return next(used, None)


def split_off_reasoning(answer: str, own_tags: Tags | None) -> tuple[str, str]:
    """Return the reasoning that an answer begins with, in any model's tags, and the rest.

    For a model that uses <think>, that tag may be missing, since its prompts can end with it.
    """
    for tags in _KNOWN_TAGS:
        before, closing, after = answer.lstrip().partition(tags.closing.strip())
        opening = tags.opening.strip()
        if closing and (before.startswith(opening) or (tags == own_tags == THINK_TAGS and opening not in before)):
            return before.removeprefix(opening).strip(), after.lstrip()
    return "", answer
