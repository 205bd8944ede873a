"""An example as the text that the model sees, with the spans that it is to learn."""

from typing import Any

from moro_core.data.examples import Example, Text
from moro_core.data.rendering.result import Rendering
from moro_core.data.rendering.template import Template
from moro_core.data.rendering.transcript import transcript


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._end = tokenizer.eos_token
        self._template = Template(tokenizer) if tokenizer.chat_template else None

    def render(self, example: Example) -> Rendering:
        if isinstance(example, Text):
            return Rendering(example.text, [(0, len(example.text))])
        return self._template.render(example) if self._template else transcript(example, self._end)
