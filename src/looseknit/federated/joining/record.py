"""What a site agreed to, sent and was told. It outlasts restarts, and holds no token or row."""

import contextlib
import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from looseknit.errors import UsageError
from looseknit.federated.joining.record_text import Entry, in_plain_words
from looseknit.federated.messages import Payload
from looseknit.federated.plan import Plan
from looseknit.files.paths import append, find_files, read_whole, reading, replacing
from looseknit.job.data.fingerprint import fingerprint
from looseknit.redaction import without_secrets
from looseknit.tasks.task import Examples


class Record:
    """Two logs that only grow, and `record.txt`, which is written from them."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        self._logs = {name: _entries(folder / f"{name}.jsonl") for name in ("events", "sent")}

    @property
    def has_spent(self) -> bool:
        return any(entry.get("event") == "spent" for entry in self._logs["events"])

    @property
    def began_without_noise(self) -> bool:
        """Whether this site has joined this very run without privacy by example."""
        own = (x for x in self._logs["events"] if x.get("run") == self._plan.run and "plan" in x)
        return any(not entry["plan"]["example_privacy"] for entry in own)

    def note_joining(self, server: str, site: str, data: dict[str, str], goes_on: bool) -> None:
        """With `goes_on`, this process has joined already, to agree on a table."""
        plan = self._plan.model_dump(mode="json", exclude={"files", "shapes", "frozen", "digest"})
        task = {key: plan["task"][key] for key in plan["task"].keys() & {"name", "columns"}}
        where = without_secrets({"server": server, "site": site, "data": data})
        self.note("joined", plan=plan | {"task": task}, goes_on=goes_on, **where)

    def note(self, event: str, **facts: Any) -> None:
        """Unless it is the last thing that was noted of its kind."""
        entry = {"run": self._plan.run, "event": event} | facts
        last = next((x for x in reversed(self._logs["events"]) if x.get("event") == event), {})
        if event == "joined" or not entry.items() <= last.items():
            self._add("events", entry)

    def note_sending(self, round: int, instruction: Payload, answer: Payload, body: bytes) -> None:
        """Before it is sent: if it cannot be logged, it does not leave."""
        entry = {
            "run": self._plan.run,
            "round": round,
            "subject": instruction.fields.get("subject") or "model",
            "phase": instruction.fields.get("phase"),
            "fields": [*answer.fields, *answer.tensors],
            "bytes": len(body),
            "sha256": hashlib.sha256(body).hexdigest(),
        }
        self._add("sent", entry)

    def _add(self, name: str, entry: Entry) -> None:
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds")} | entry
        append(self._folder / f"{name}.jsonl", f"{json.dumps(entry)}\n".encode())
        self._logs[name].append(entry)
        with replacing(self._folder / "record.txt") as draft:
            draft.write_text(in_plain_words(**self._logs), encoding="utf-8")


def checksums(paths: list[str], examples: Examples | None = None) -> dict[str, str]:
    """Of each path, in words. Data that is no file has that of some of its `examples`."""
    with contextlib.suppress(UsageError):
        if found := {path: _checksum(find_files([path])) for path in paths}:
            return found
    sample = json.dumps(fingerprint(examples, {}), sort_keys=True, default=str).encode()
    source = examples.source if examples else "Python"
    return {source: f"SHA-256 {hashlib.sha256(sample).hexdigest()}, of a sample of the examples"}


def _checksum(files: list[Path]) -> str:
    digests = []
    for path in files:
        with reading(path) as file:
            digest = hashlib.sha256()
            while piece := file.read(1 << 20):
                digest.update(piece)
        digests.append(digest.hexdigest())
    if len(files) == 1:
        return f"SHA-256 {digests[0]}"
    whole = hashlib.sha256("".join(f"{one}\n" for one in sorted(digests)).encode()).hexdigest()
    return f"SHA-256 {whole}, of the sorted checksums of {len(files):,} files"


def _entries(path: Path) -> list[Entry]:
    text, entries = read_whole(path) if path.exists() else b"", []
    if text and not text.endswith(b"\n"):  # cut short by a kill, before anything was sent
        append(path, b"\n")
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries
