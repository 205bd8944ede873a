"""A conversation for a base model, which has no chat template."""

from moro_core.data.examples import Conversation
from moro_core.data.rendering.result import Rendering
from moro_core.data.rendering.rewrites import thinking, tools_as_text


def transcript(conversation: Conversation, end_token: str) -> Rendering:
    text, spans, is_pair = "", [], conversation.is_pair
    for turn in tools_as_text(conversation).turns:
        content = thinking(turn.reasoning) + turn.content
        content = content if is_pair else f" {content}"
        if text and not text[-1].isspace() and not (is_pair and content[:1].isspace()):
            text += "\n"
        if not is_pair:
            text += f"{turn.role.capitalize()}:"
        if turn.learned:
            spans.append((len(text), len(text) + len(content)))
        text += content
        if turn.role == "assistant":
            text += end_token
    return Rendering(text, spans)
