"""From what `dataset.source` and `dataset.validation_source` name to lists of files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from moro_core.config.settings import HUB_PREFIXES, DatasetSettings
from moro_core.data.streams import plain_suffix
from moro_core.errors import BadInput, require
from moro_core.text import did_you_mean, first_line, listed

# A folder gives the first of these kinds that it has, so that a README or an index is not taken for data.
_KINDS = ((".parquet", ".arrow"), (".jsonl", ".ndjson", ".json", ".csv", ".tsv"), (".txt", ".md", ".markdown"))
_DESCRIPTIONS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_WILDCARD = re.compile(r"[*?[]")
_HELD_OUT_NAME = re.compile(r"(^|[\W_])(test|valid|validation|val|dev|eval)([\W_]|$)")


def data_files(dataset: DatasetSettings) -> tuple[list[Path], list[Path], list[str]]:
    """Return the files to train on and those to validate on, in the order of reading, and notes on their choice."""
    held_out = _files_of(dataset.validation_source or [], dataset.model_copy(update={"split": "validation"}))
    named, real_paths = _files_of(dataset.source, dataset), {path.resolve() for path in held_out}
    if not (files := [path for path in named if path.resolve() not in real_paths]):
        raise BadInput(
            "dataset.validation_source names all the files of dataset.source, so nothing is left to train on. "
            "Name another file, or remove it and set dataset.validation_ratio."
        )
    notes: list[str] = []
    for folder in (Path(source) for source in dataset.source if os.path.isdir(source)):  # noqa: PTH112 (never raises)
        notes += _about_folder(folder, in_folder(folder), files)
    if both := [path.name for path in named if path.resolve() in real_paths]:
        notes.append(f"{listed(both)} is in dataset.validation_source, and so is not trained")
    is_local = not any(source.startswith(HUB_PREFIXES) for source in dataset.source)
    if is_local and (dataset.subset or dataset.split != "train"):
        notes.append("dataset.split and dataset.subset have no effect: they are for a dataset on the Hub")
    return files, held_out, notes


def _files_of(sources: list[str], dataset: DatasetSettings) -> list[Path]:
    files: list[Path] = []
    for source in sources:
        path = Path(source)
        try:
            if source.startswith(HUB_PREFIXES):
                files += _from_the_hub(source, dataset)
            elif path.is_dir():
                files += in_folder(path)
            else:
                files += _matching(path) if _WILDCARD.search(source) and not path.exists() else [_existing(path)]
        except OSError as error:
            raise BadInput(f"{source}: cannot read the data: {error.strerror}.") from None
    return list(dict.fromkeys(files))


def in_folder(folder: Path) -> list[Path]:
    """Return the data files of a folder. Subfolders count only if the folder itself has no file of rows."""
    own = [path for path in _visible(folder) if path.is_file()]
    if files := _of_first_kind(own, _KINDS[:-1]) or _of_first_kind(list(_below(folder)), _KINDS):
        return files
    raise BadInput(f"{folder} holds no data file. moro looks for {', '.join(sum(_KINDS, ()))}, also compressed.")


def _of_first_kind(paths: list[Path], kinds: tuple[tuple[str, ...], ...]) -> list[Path]:
    """Return the files of the preferred kind, without the compressed copy of one that is there unpacked."""
    present, paths = set(paths), [path for path in paths if path.name not in _DESCRIPTIONS]
    paths = [path for path in paths if plain_suffix(path) == path.suffix.lower() or path.with_suffix("") not in present]
    return next(filter(None, ([path for path in paths if plain_suffix(path) in kind] for kind in kinds)), [])


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$", "__MACOSX")))


def _below(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not (path / "control").is_dir():  # not a run
            yield from _below(path)


def _about_folder(folder: Path, taken: list[Path], trained: list[Path]) -> Iterator[str]:
    names = [path.relative_to(folder) for path in taken]
    used = {name.parts[0] for name in names}
    if left := [f"{path.name}/" if path.is_dir() else path.name for path in _visible(folder) if path.name not in used]:
        yield f"Not read from {folder}: {listed(left)}"
    names = [name for name in names if folder / name in trained]
    held_out = [str(name) for name in names if _HELD_OUT_NAME.search(str(name).lower())]
    if 0 < len(held_out) < len(names):
        yield f"{listed(held_out)} in {folder} is trained like the rest. To leave it out, name the other files"


def _matching(pattern: Path) -> list[Path]:
    base = next(folder for folder in pattern.parents if folder.is_dir())
    try:
        found = [path.relative_to(base) for path in base.glob(str(pattern.relative_to(base)))]
    except ValueError as error:
        raise BadInput(f"{pattern}: {error}.") from None
    visible = sorted(base / path for path in found if not any(part.startswith(".") for part in path.parts))
    if files := [path for path in visible if path.is_file()]:
        return files
    raise BadInput(f"{pattern}: no data file matches.")


def _existing(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise BadInput(f"{path} is not a plain file. The data is read more than once, so save it to a file first.")
    hint = did_you_mean(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""  # noqa: PTH208 (names)
    if not path.parent.is_dir() and not path.suffix:
        hint = f" For a dataset on the Hub, write hf:{path.parent.name}/{path.name}."
    raise BadInput(f"{path}: no such data file or folder.{hint}")


def _from_the_hub(source: str, dataset: DatasetSettings) -> list[Path]:
    """Return the Arrow files that `datasets` keeps in its cache for a dataset on the Hub."""
    require("datasets", "datasets", source)
    import datasets

    name, _, revision = source.removeprefix(HUB_PREFIXES[0]).removeprefix(HUB_PREFIXES[1]).partition("@")
    try:
        loaded = datasets.load_dataset(
            name, dataset.subset, split=dataset.split, revision=revision or None, keep_in_memory=False
        )
    except Exception as error:
        raise BadInput(
            f"Cannot load the split {dataset.split} of {source}: {first_line(error).rstrip('.')}. Check the name, "
            "dataset.subset, dataset.split and the connection; a gated dataset needs `hf auth login`."
        ) from None
    return [Path(each["filename"]) for each in loaded.cache_files]
