"""Handing an exported model to Ollama, and checking that it then gets the tokens that it was trained on."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ollama

from moro_core.config.settings import ModelSettings
from moro_core.data.prompts import Prompter
from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn
from moro_core.errors import BadInput
from moro_core.export.modelfile import OllamaTemplate, modelfile
from moro_core.model.vocabulary import Vocabulary, file_of
from moro_core.run.progress import Progress
from moro_core.text import first_line

# What the importer of Ollama 0.24 takes. It serves only for a warning where Ollama cannot be asked.
_IMPORTED = re.compile(
    r"(Llama4?|Mllama|Mixtral|Mistral3|Ministral3|Gemma(|2|3|3n|4)|Phi3|Cohere|Olmo3|GptOss|Deepseek(V3|OCR)|NemotronH"
    r"|Qwen2|Qwen2_5_VL|Qwen3(Next|VL|VLMoe|_5|_5Moe)|Glm(4MoeLite|Ocr)|Lfm2(|Moe|Vl)|Laguna)For\w+"
)
# llama.cpp's names for pre-tokenizers that the importer does not recognise, by their steps in tokenizer.json.
_PRE_TOKENIZERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
_ROPE_OF_LLAMA = (None, "default", "linear", "llama3")
_GGUF = "model.gguf"
_BY_LLAMA_CPP = (
    "Convert the folder with llama.cpp's convert_hf_to_gguf.py, and name that file after FROM in the Modelfile"
)
_PROBE = 'I\'m testing (twice): 1,234.50 $ for naïve "tokens"?\n\n    x_1 = f(y)'
_SECONDS_TO_ANSWER, _SECONDS_TO_LOAD = 30, 600


@dataclass(frozen=True)
class ForOllama:
    """An exported folder with a Modelfile, and what is needed to judge its import."""

    prompter: Prompter
    architecture: str
    pre_tokenizer: str | None  # what the importer will get wrong, by llama.cpp's name
    warnings: list[str]


def prepare(
    folder: Path, model: ModelSettings, vocabulary: Vocabulary, prompter: Prompter, sample_tokens: int
) -> ForOllama:
    """Add a Modelfile to a merged model, and what Ollama's importer looks for and transformers no longer saves."""
    tokenizer, config = vocabulary.tokenizer, _read(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        part |= _rope_as_in_transformers_4(part.get("rope_parameters") or {})
    _write(folder / "config.json", config)
    pipeline = _read(folder / "tokenizer.json")
    if pipeline["model"].get("byte_fallback") and (pieces := file_of(model, "tokenizer.model")):
        shutil.copyfile(pieces, folder / "tokenizer.model")  # or SentencePiece is taken for GPT-2's encoding
        _write(folder / "added_tokens.json", tokenizer.get_added_vocab())

    # Said outright, or Ollama's importer and llama.cpp's converter disagree on it, and one of them doubles the token.
    adds_a_token = False
    with suppress(Unusable):  # the template then gets its own refusal
        adds_a_token = [tokenizer.bos_token_id] == tokenizer.encode("a")[:1] == prompter.ids([Turn("user", "a")])[:1]
    _write(folder / "tokenizer_config.json", _read(folder / "tokenizer_config.json") | {"add_bos_token": adds_a_token})
    template = OllamaTemplate(prompter, tokenizer.bos_token if adds_a_token else "")
    generation = _read(folder / "generation_config.json")
    stop_tokens = tokenizer.convert_ids_to_tokens(vocabulary.stop_ids)
    (folder / "Modelfile").write_text(modelfile(template, stop_tokens, generation, sample_tokens), encoding="utf-8")

    architecture, warnings = config["architectures"][0], list(template.shortcomings())
    rope = (config.get("rope_parameters") or {}).get("rope_type")
    if architecture == "LlamaForCausalLM" and rope not in _ROPE_OF_LLAMA:
        warnings.append(f"Ollama's importer drops this model's rotary scaling ({rope}). {_BY_LLAMA_CPP}")
    return ForOllama(prompter, architecture, _pre_tokenizer(pipeline), warnings)


def hand_over(folder: Path, prepared: ForOllama, name: str, quantize: str | None, progress: Progress) -> Iterator[str]:
    """Have Ollama import a prepared folder, and yield lines that say what came of it."""
    create = ["create", name, "-f", str(folder / "Modelfile"), *(["--quantize", quantize] if quantize else [])]
    if why := _why_ollama_cannot_be_used():
        if not _IMPORTED.fullmatch(prepared.architecture):
            yield f"[WARN] Ollama 0.24 cannot import {prepared.architecture}. {_BY_LLAMA_CPP}."
        elif prepared.pre_tokenizer:
            yield (
                "[WARN] Ollama's importer splits punctuation otherwise than this model's tokenizer. moro corrects that "
                f"only if Ollama runs during the export. {_BY_LLAMA_CPP}."
            )
        yield f"{why} This command is left:\n{shlex.join(['ollama', *create])}"
        return
    progress.begin("Importing into Ollama")
    try:
        if prepared.pre_tokenizer:
            yield from _correct_the_pre_tokenizer(folder, prepared.pre_tokenizer)
        _ollama(*create)
    except _Failed as failure:
        if "unsupported architecture" in str(failure):
            raise BadInput(f"Ollama cannot import {prepared.architecture}. {_BY_LLAMA_CPP}.") from None
        retry = shlex.join(["ollama", *create])
        raise BadInput(f"Ollama could not import the model: {failure}. To try again: {retry}") from None
    progress.begin("Checking Ollama's tokens")
    yield _compare_token_counts(name, prepared.prompter)
    yield f"To talk to it: {shlex.join(['ollama', 'run', name])}"


class _Failed(Exception):
    """The last words of a program that has failed."""


def _ollama(*arguments: str) -> str:
    return _run("ollama", *arguments)


def _run(*command: str, timeout: float | None = None) -> str:
    ended = subprocess.run(command, capture_output=True, errors="replace", stdin=subprocess.DEVNULL, timeout=timeout)
    if ended.returncode:
        last_line = ended.stderr.strip().rpartition("\n")[2].rpartition("Error: ")[2]
        raise _Failed(last_line.rstrip(".") or f"it ended with exit code {ended.returncode}")
    return ended.stdout


def _why_ollama_cannot_be_used() -> str | None:
    if not shutil.which("ollama"):
        return "Ollama is not installed here."
    try:
        _run("ollama", "list", timeout=_SECONDS_TO_ANSWER)
    except (_Failed, subprocess.TimeoutExpired):
        return "Ollama is not running. Start it with `ollama serve`."
    return None


def _correct_the_pre_tokenizer(folder: Path, pre_tokenizer: str) -> Iterator[str]:
    """Have Ollama convert the folder, set one field of the result with llama.cpp's tool, and import that instead.

    The importer's fallback cuts at every punctuation mark, so that "I'm" becomes three tokens in place of two.
    """
    path, draft = folder / "Modelfile", f"moro-import-{os.getpid()}"
    _ollama("create", draft, "-f", str(path))
    try:
        converted = re.search(r"^FROM (.+)$", _ollama("show", "--modelfile", draft), re.MULTILINE)
        if not converted or not os.access(converted[1], os.R_OK):
            yield f"[WARN] Ollama's own files cannot be read here, to correct its pre-tokenizer. {_BY_LLAMA_CPP}."
            return
        tool = (sys.executable, "-m", "gguf.scripts.gguf_new_metadata", "--force", "--pre-tokenizer", pre_tokenizer)
        _run(*tool, converted[1], str(folder / _GGUF))
        path.write_bytes(path.read_bytes().replace(b"FROM .", f"FROM ./{_GGUF}".encode(), 1))
    finally:
        _ollama("rm", draft)


def _compare_token_counts(name: str, prompter: Prompter) -> str:
    turns = [Turn("user", _PROBE), Turn("assistant", "It's fine."), Turn("user", _PROBE)]
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    options = {"num_predict": 1, "num_gpu": 0}  # a run may be training on the GPU
    try:
        client = ollama.Client(timeout=_SECONDS_TO_LOAD, trust_env=False)
        theirs = client.chat(name, messages, options=options, keep_alive=0).prompt_eval_count
    except ollama.ResponseError as error:
        raise BadInput(
            f"Ollama has imported {name}, but cannot run it: {first_line(error)}. {_BY_LLAMA_CPP}."
        ) from None
    except Exception as error:  # of the client's transport
        return f"[WARN] Ollama has imported {name}, but its tokens could not be checked: {first_line(error)}"
    if theirs == (ours := len(prompter.ids(turns))):
        return f"Ollama has imported {name}. It makes {ours} tokens of a test conversation, as the training would."
    return (
        f"[WARN] Ollama has imported {name}, but makes {theirs} tokens of a test conversation, where the training "
        f"makes {ours}. Its answers may be worse. {_BY_LLAMA_CPP}."
    )


def _rope_as_in_transformers_4(rope: dict[str, Any]) -> dict[str, Any]:
    """Return the older keys for the rotary embeddings. Without them, the importer takes a default without a word."""
    local, rope = rope.get("sliding_attention") or {}, rope.get("full_attention") or rope
    older = {
        "rope_theta": rope.get("rope_theta"),
        "rope_local_base_freq": local.get("rope_theta"),
        "partial_rotary_factor": None if local else rope.get("partial_rotary_factor"),
    }
    if rope.get("rope_type", "default") != "default" and not local:
        older["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return {key: value for key, value in older.items() if value is not None}


def _pre_tokenizer(pipeline: dict[str, Any]) -> str | None:
    whole = pipeline.get("pre_tokenizer") or {}
    steps = whole.get("pretokenizers", [whole])
    is_usual = all(step.get("use_regex", True) and step.get("individual_digits", True) for step in steps)
    return _PRE_TOKENIZERS.get(tuple(step.get("type") for step in steps)) if is_usual else None


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))
