"""Files that only their owner may read, from the first byte on."""

from pathlib import Path

from looseknit.files.paths import explained, replacing


def write_private(path: Path, text: str) -> None:
    with explained(path, "written"):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.parent.chmod(0o700)
        with replacing(path) as draft:
            draft.chmod(0o600)
            draft.write_text(text, encoding="utf-8")
        path.chmod(0o600)  # it has taken the mode of a file that it replaced
