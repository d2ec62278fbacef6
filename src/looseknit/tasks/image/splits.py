"""What DATA holds, and which part of it is held out."""

from collections.abc import Sequence
from pathlib import Path

from looseknit.errors import UsageError
from looseknit.files import splits
from looseknit.files.paths import explained, locate
from looseknit.tasks.image import folders, idx
from looseknit.tasks.image.digits import read_digits
from looseknit.tasks.image.sources import Pictures

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")
_DIGITS = [Path("digits", "train"), Path("digits", "test")]


def to_train(data: Sequence[str]) -> list[Pictures]:
    sources = [_read(path) for path in splits.find_parts(data, _sets_in).to_train()]
    for source in sources:
        folders.refuse_held_out_inside(source)
    return sources


def held_out(data: Sequence[str]) -> list[Pictures]:
    return [_read(path) for path in splits.find_parts(data, _sets_in).held_out]


def sample(data: Sequence[str]) -> list[Pictures]:
    return [_read(path) for path in splits.find_parts(data, _sets_in).sample]


def to_score(data: Sequence[str], labelled: bool = True) -> list[Pictures]:
    return [_read(path, labelled) for path in splits.files_to_score(data, labelled, _sets_in)]


def _sets_in(name: str) -> list[Path]:
    """Each is a folder of class folders, or an IDX file."""
    with explained(name, "read"):
        exists = (path := locate(name)).exists()
    if name == "digits" and not exists:
        return _DIGITS
    if not exists:
        raise UsageError(f'{name} does not exist. Give a folder, an IDX file, or "digits".')
    if not path.is_dir():
        return [path]
    if files := idx.image_files(path):
        if sum(splits.part_named(file.name) in (None, splits.TRAIN) for file in files) > 1:
            raise UsageError(f"{path} has several sets of IDX files. Name one images file.")
        return files
    inside = folders.subfolders(path)
    parts = {folder: part for folder in inside if (part := splits.part_named(folder.name))}
    # A folder that holds pictures and not classes is a class, such as train, the vehicle.
    has_classes = any(len(folders.subfolders(folder)) > 1 for folder in parts)
    if not has_classes and not (len(parts) == len(inside) and len(set(parts.values())) > 1):
        return [path]
    folders.refuse_loose_pictures(path)
    for stray in inside:
        if stray not in parts and folders.picture_files(stray):
            raise UsageError(
                f"{stray} is beside {min(parts)}, and is named as no part. Arrange the images as "
                f"{path / 'train' / 'CLASS' / 'picture.jpg'}, or name each part's folder yourself."
            )
    return list(parts)


def _read(path: Path, labelled: bool = True) -> Pictures:
    if path in _DIGITS and not path.exists():
        return read_digits()[_DIGITS.index(path)]
    if path.is_dir():
        return folders.read_classes(path) if labelled else folders.read_unlabelled(path)
    if idx.is_idx(path):
        return idx.read_idx(path, labelled)
    if path.name.lower().endswith(_ARCHIVES):
        raise UsageError(f"{path} is an archive. Unpack it, and give the folder.")
    if labelled:
        raise UsageError(f"{path} has no labels. Give a folder of class folders, or an IDX file.")
    return Pictures(str(path), [str(path)], labels=None)
