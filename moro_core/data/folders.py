"""Which files of a folder are data, and which split each belongs to."""

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from moro_core.data.streams import plain_suffix
from moro_core.errors import BadInput
from moro_core.text import listed

# A folder gives the first of these kinds that it has, so that a README or an index is not taken for data.
_ROWS = ((".parquet", ".arrow"), (".jsonl", ".ndjson", ".json", ".csv", ".tsv"), (".xlsx", ".xls", ".ods"))
_TEXT = (".txt", ".md", ".markdown")
_UNKNOWN_TO_THE_FIRST_RELEASE = (".xlsx", ".xls", ".ods", ".zst", ".zstd")
_DESCRIPTIONS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class _Shard(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    """The state.json that `save_to_disk` writes."""

    shards: list[_Shard] = msgspec.field(name="_data_files")


def in_folder(folder: Path, *, as_first_released: bool = False) -> list[Path]:
    """Return the data files of a folder. Subfolders count only if the folder itself has no file of rows."""

    def candidates(paths: list[Path]) -> list[Path]:
        if as_first_released:
            return [path for path in paths if path.suffix.lower() not in _UNKNOWN_TO_THE_FIRST_RELEASE]
        return _without_leftovers(paths)

    own = [path for path in _visible(folder) if path.is_file()]
    kinds = (*_ROWS, _TEXT)
    if files := _of_first_kind(candidates(own), _ROWS) or _of_first_kind(candidates(list(_below(folder))), kinds):
        return files
    raise BadInput(f"{folder} holds no data file. moro looks for {', '.join(sum(kinds, ()))}, also compressed.")


def is_named_like_data(path: Path) -> bool:
    return plain_suffix(path) in sum(_ROWS, _TEXT)


def not_read(folder: Path, taken: list[Path]) -> Iterator[str]:
    """Yield a note on what else is in a folder, if anything is."""
    used = {path.relative_to(folder).parts[0] for path in taken} | _DESCRIPTIONS | {"state.json"}
    if left := [f"{path.name}/" if path.is_dir() else path.name for path in _visible(folder) if path.name not in used]:
        yield f"Not read from {folder}: {listed(left)}"


def splits_of(folder: Path, files: list[Path]) -> dict[Path, str | None]:
    """Return train, validation or test for each file whose path within a folder has a word for one.

    The outermost word decides, and one that all the files have comes last: `training_data/test.jsonl` is a test split.
    """
    named = {path: splits_named(path.relative_to(folder)) for path in files}
    shared = {split for split in _SPLITS.values() if all(split in each for each in named.values())}
    return {path: min(splits, key=shared.__contains__, default=None) for path, splits in named.items()}


def splits_named(name: Path) -> list[str]:
    """Return the splits that a path has a word for, part by part."""
    by_part = [{_SPLITS.get(word) for word in _words(part)} for part in name.parts]
    return [split for named in by_part for split in ("train", "validation", "test") if split in named]


def of_split(split: str, folder: Path, files: list[Path]) -> list[Path]:
    if split.lower() in _SPLITS:
        return [path for path, own in splits_of(folder, files).items() if own == _SPLITS[split.lower()]]
    word = re.compile(rf"(^|[\W_]){re.escape(split)}([\W_]|$)", re.IGNORECASE)
    return [path for path in files if word.search(str(path.relative_to(folder)))]


def _words(name: str) -> list[str]:
    """`TrainSet`, `train_set` and `train2` all have the word `train`. So have `trainset` and `traindata`."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [word.removesuffix("set").removesuffix("data") for word in words]


def _without_leftovers(paths: list[Path]) -> list[Path]:
    """Keep only a saved dataset's own shards of the files beside them. `map` and `filter` leave their caches there."""
    present = set(paths)
    for state in [
        path for path in paths if path.name == "state.json" and path.with_name("dataset_info.json") in present
    ]:
        try:
            shards = [
                state.parent / each.filename
                for each in msgspec.json.decode(state.read_bytes(), type=_SavedDataset).shards
            ]
        except msgspec.DecodeError as error:
            raise BadInput(f"{state} is damaged ({error}). Save the dataset again.") from None
        if missing := next((shard for shard in shards if shard not in present), None):
            raise BadInput(f"{state} lists {missing.name}, which is not there. Copy the whole folder again.")
        present = {path for path in present if path.parent != state.parent} | set(shards)
    return [path for path in paths if path in present]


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
