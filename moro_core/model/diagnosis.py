"""Why a model could not be loaded, and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub

from moro_core.config.settings import ModelSettings
from moro_core.device.errors import classify
from moro_core.errors import BadInput
from moro_core.text import first_line


@contextmanager
def explained(model: ModelSettings, key: str = "model.name") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__module__.startswith("moro_core") or classify(error) in {"host_oom", "oom"}:
            raise
        raise BadInput(f"{key}: {_diagnosis(error, model)}") from None


def _diagnosis(error: BaseException, model: ModelSettings) -> str:  # noqa: C901 (one flat case for each cause)
    causes, name = [error], model.name
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in causes)

    if "trust_remote_code" in str(error):
        return f"{name} comes with Python code of its own. If you trust its authors, set model.trust_remote_code."
    if caused_by(hub.GatedRepoError):
        return f"{name} is gated. Accept its terms on its page of the Hub, and log in with `hf auth login`."
    if caused_by(hub.RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {model.revision}. Check model.revision."
    if caused_by(hub.RepositoryNotFoundError, hub.HFValidationError):
        return f"{name} is no folder here, and no model on the Hub. Check it; a private one needs `hf auth login`."
    if any(getattr(getattr(each, "response", None), "status_code", None) in (401, 403) for each in causes):
        return f"the Hub denies access to {name}. Check the name, and that your token may read it (`hf auth login`)."
    if caused_by(hub.LocalEntryNotFoundError, hub.OfflineModeIsEnabled):
        return f"{name} is not in the cache, and the Hub cannot be reached. Check the connection and HF_HUB_OFFLINE."
    if "AutoModelForCausalLM" in str(error):
        return f"{name} is not a causal language model. Name a model that generates text."
    if classify(error) == "disk":
        return f"the disk has no room for {name}. Free some space, or point HF_HOME at another disk."
    if Path(name, "adapter_config.json").is_file():
        return f"{name} is an adapter. To train it further, name it in adapter.start_from, and not here."
    return f"cannot load {name}: {first_line(error).rstrip('.')}. Check the name, its files and the connection."
