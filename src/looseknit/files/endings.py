"""A file's ending must not promise another format than the file holds."""

import mimetypes
from pathlib import Path

from looseknit.errors import UsageError

_OF_DATA = """
    7z arff arrow avro bz2 ckpt db docx dta duckdb feather geojson gz h5 hdf5 ipc joblib jsonl
    jsonlines ldjson libffm libsvm lz4 lzma mat md msgpack ndjson npy npz numbers ods onnx orc parq
    parquet pb pickle pkl pq psv pt pth rar rds rec safetensors sas7bdat sav snappy sql sqlite
    sqlite3 svm tab tfrecord tgz toml webp xlsb xlsm xlsx xz yaml yml zst
"""


def require_ending(path: Path, content: str, *endings: str, ending: str | None = None) -> None:
    """One of `endings`, or one that names no format, such as .txt, .out or a date."""
    ending = path.suffix.lower() if ending is None else ending
    if ending in (*endings, ""):
        return
    kind = mimetypes.MimeTypes().types_map[True].get(ending, "text/plain")
    if ending[1:] in _OF_DATA.split() or kind not in ("text/plain", "application/octet-stream"):
        raise UsageError(
            f"{path} would hold {content}, which is not what {ending} stands for. "
            f"End its name in {' or '.join(endings)}."
        )
