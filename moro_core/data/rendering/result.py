"""What every way of rendering gives."""

from dataclasses import dataclass, field


@dataclass
class Rendering:
    text: str
    answers: list[tuple[int, int]]  # spans of characters, each without its stop token
    templated: bool = False  # the chat template has placed the special tokens
    remarks: list[str] = field(default_factory=list)
    dropped_reasoning: str = ""

    def insert(self, at: int, words: str) -> None:
        """They are part of an answer that begins there."""
        self.text = self.text[:at] + words + self.text[at:]
        self.answers = [
            (start + len(words) if start > at else start, end + len(words) if end >= at else end)
            for start, end in self.answers
        ]
