"""From what `dataset.source` and `dataset.validation_source` name to lists of files."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from moro_core.config.settings import HUB_PREFIXES, DatasetSettings
from moro_core.data.folders import in_folder, not_read, of_split, splits_named, splits_of
from moro_core.errors import BadInput, require
from moro_core.text import did_you_mean, first_line, listed

_WILDCARD = re.compile(r"[*?[]")


@dataclass
class DataFiles:
    """The files of a run in the order of reading, and notes on their choice."""

    by_source: list[list[Path]] = field(default_factory=list)  # to train on; none is there twice
    weights: dict[Path, float] = field(default_factory=dict)
    held_out: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class _Source:
    """The files that one name stands for."""

    named: list[Path]
    validation: list[Path] = field(default_factory=list)  # of a folder with splits
    unused: list[Path] = field(default_factory=list)  # likewise
    folder: Path | None = None
    has_the_split: bool = False


def data_files(dataset: DatasetSettings, *, as_first_released: bool = False) -> DataFiles:
    """Choose the files. A run that the first release began goes on with all the splits of its folders."""
    sources = [_source(name, dataset.split, dataset.subset, as_first_released) for name in dataset.source]
    for_validation = [_source(name, "validation", dataset.subset, False) for name in dataset.validation_source or ()]
    chosen = DataFiles(held_out=list(dict.fromkeys(path for source in for_validation for path in source.named)))
    kept_out = {path.resolve() for path in chosen.held_out}
    for source, weight in zip(sources, dataset.weights or [1.0] * len(sources), strict=True):
        trained = [path for path in source.named if path.resolve() not in kept_out]
        chosen.by_source.append([path for path in trained if path not in chosen.weights])
        chosen.weights |= {path: max(weight, chosen.weights.get(path, 0)) for path in trained}
    if not chosen.weights:
        raise BadInput(
            "dataset.validation_source names all the files of dataset.source, so nothing is left to train on. "
            "Name another file, or remove it and set dataset.validation_ratio."
        )
    for source in sources:
        _set_other_splits_aside(source, chosen, holds_out=not dataset.validation_source)
        chosen.notes += _on_trained_splits([path for path in source.named if path in chosen.weights])

    named = Counter(path for source in sources for path in source.named)
    found = dict.fromkeys(path for source in sources for path in (*source.named, *source.validation, *source.unused))
    if both := [path.name for path in found if path.resolve() in kept_out]:
        chosen.notes.append(f"{listed(both)} is in dataset.validation_source, and so is not trained")
    if twice := [path.name for path, times in named.items() if times > 1]:
        chosen.notes.append(
            f"{listed(twice)} is named more than once, and is read once. To train it more often, set dataset.weights"
        )
    if dataset.subset and not any(name.startswith(HUB_PREFIXES) for name in dataset.source):
        chosen.notes.append("dataset.subset has no effect: it is for a dataset on the Hub")
    if dataset.split != "train" and not any(source.has_the_split for source in sources):
        chosen.notes.append(f"dataset.split has no effect: no source has a split {dataset.split}")
    return chosen


def _set_other_splits_aside(source: _Source, chosen: DataFiles, *, holds_out: bool) -> None:
    """Hold out a folder's validation split, and say what is not trained. A file that is also named is trained."""
    if not (folder := source.folder):
        return
    chosen.notes += not_read(folder, [*source.named, *source.validation, *source.unused])

    def names(paths: list[Path]) -> str:
        return listed(list(dict.fromkeys(path.relative_to(folder).parts[0] for path in paths)))

    others = [path for path in (*source.validation, *source.unused) if path not in chosen.weights]
    if holds_out and (validation := [path for path in source.validation if path in others]):
        chosen.held_out += [path for path in validation if path not in chosen.held_out]
        chosen.notes.append(f"The validation split of {folder} ({names(validation)}) is held out, and not trained")
    if unused := [path for path in others if path not in chosen.held_out]:
        chosen.notes.append(f"Other splits of {folder} are not trained: {names(unused)}. To train one, name it")


def _on_trained_splits(files: list[Path]) -> Iterator[str]:
    """Yield a note if some of the files that a folder or a glob gives look like a test or validation split."""
    if len(files) < 2:
        return
    folder = Path(os.path.commonpath(files))
    names = [path.relative_to(folder) for path in files]
    doubtful = [str(name) for name in names if {"validation", "test"} & {*splits_named(name)}]
    if 0 < len(doubtful) < len(files):
        yield f"{listed(doubtful)} in {folder} is trained like the rest. To leave it out, name the other files"


def _source(name: str, split: str, subset: str | None, as_first_released: bool) -> _Source:
    path = Path(name)
    try:
        if name.startswith(HUB_PREFIXES):
            return _Source(_from_the_hub(name, split, subset), has_the_split=True)
        if not path.is_dir():
            return _Source(_matching(path) if _WILDCARD.search(name) and not path.exists() else [_existing(path)])
        files = in_folder(path, as_first_released=as_first_released)
        return _Source(files, folder=path) if as_first_released else _by_split(path, files, split)
    except OSError as error:
        raise BadInput(f"{name}: cannot read the data: {error.strerror}.") from None


def _by_split(folder: Path, files: list[Path], split: str) -> _Source:
    """Divide a folder's files. One that lacks the split is taken whole, unless it has a train split."""
    splits, named = splits_of(folder, files), of_split(split, folder, files)
    if not named and "train" in splits.values():
        there = listed(list(dict.fromkeys(path.relative_to(folder).parts[0] for path in files)))
        raise BadInput(f"{folder} has no split {split}. It holds: {there}. Name a file, or change dataset.split.")
    if not named:
        return _Source(files, folder=folder)
    if split == "train" and not (folder / "dataset_dict.json").is_file():
        named = [path for path in files if splits[path] in ("train", None)]
    validation = [path for path in files if splits[path] == "validation" and path not in named]
    unused = [path for path in files if path not in named and path not in validation]
    return _Source(named, validation, unused, folder, has_the_split=True)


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


def _from_the_hub(source: str, split: str, subset: str | None) -> list[Path]:
    """Return the Arrow files that `datasets` keeps in its cache for a dataset on the Hub."""
    name, _, revision = source.removeprefix(HUB_PREFIXES[0]).removeprefix(HUB_PREFIXES[1]).partition("@")
    if not name.strip("/ "):
        raise BadInput(f"{source} names no dataset. Write hf:OWNER/NAME.")
    require("datasets", "datasets", source)
    import datasets

    try:
        loaded = datasets.load_dataset(name, subset, split=split, revision=revision or None, keep_in_memory=False)
    except Exception as error:
        raise BadInput(
            f"Cannot load the split {split} of {source}: {first_line(error).rstrip('.')}. Check the name, "
            "dataset.subset, dataset.split and the connection; a gated dataset needs `hf auth login`."
        ) from None
    return [Path(each["filename"]) for each in loaded.cache_files]
