"""Text classification as a `Task`."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import one_hot

from looseknit.errors import UsageError
from looseknit.files.sheet import Sheet, kept_cells
from looseknit.files.splits import files_to_score, find_parts
from looseknit.tasks.defaults import FOR_TASK
from looseknit.tasks.task import FullTask, predicted_classes
from looseknit.tasks.text import models
from looseknit.tasks.text.corpus import Corpus, read_corpus, text_files
from looseknit.tasks.text.coverage import require_coverage
from looseknit.tasks.text.encoder import Encoder
from looseknit.tasks.text.examples import TextExamples
from looseknit.tasks.text.export import write_pipeline
from looseknit.tasks.text.settings import FROM_SCRATCH, TextColumns, TextSpec, Truncation
from looseknit.tasks.text.vocabulary import ID_MAP, parse_ids

TOKENIZER = "tokenizer.json"
_RATE_TIMES_WIDTH = 0.0256  # 2e-4 for the smallest BERT, and 3e-5 for BERT-base
_LORA_SPEED = 10


class TextTask(FullTask):
    exports_to = ("transformers",)

    def __init__(self, spec: TextSpec, read: Callable[[str], str], resumes: bool = False) -> None:
        self.spec, self._columns, self._resumes = spec, spec.columns, resumes
        self._scoring: Truncation = "ends" if spec.truncation == "ends" else "head"
        self._files = {name: read(name) for name in (TOKENIZER, *[ID_MAP] * spec.maps_ids)}
        id_map = parse_ids(self._files[ID_MAP].split(), ID_MAP) if spec.maps_ids else None
        try:
            self.encoder = Encoder(Tokenizer.from_str(self._files[TOKENIZER]), id_map)
        except Exception:  # the library raises nothing narrower
            raise UsageError(f"The task's {TOKENIZER} is damaged.") from None

    def use_options(self, given: dict[str, Any]) -> None:
        super().use_options({n: given[n] for n in given.keys() - TextColumns.model_fields.keys()})
        kept = {"text": None} if given.get("ignore") else {}
        self._columns = self._columns.model_copy(update=kept | given)

    def describe(self) -> dict[str, Any]:
        return self.spec.model_dump(mode="json", exclude=None if self.spec.lora else {"lora"})

    def files(self) -> dict[str, str]:
        return self._files

    def defaults(self) -> dict[str, Any]:
        sizes = (self.spec.architecture.get(k) for k in ("hidden_size", "dim", "n_embd", "d_model"))
        rate = (
            _RATE_TIMES_WIDTH
            / next(filter(None, sizes), 768)
            * (_LORA_SPEED if self.spec.lora else 1)
        )
        return FOR_TASK["text"] | dict(lr=rate)

    def build_model(self, weights: str | None = None) -> nn.Module:
        return models.build(self.spec.architecture, len(self.spec.classes), self.spec.lora, weights)

    def first_model(self) -> nn.Module:
        return self.build_model(None if self.spec.model == FROM_SCRATCH else self.spec.model)

    def read(self, data: Sequence[str], *, labelled: bool) -> TextExamples:
        files = files_to_score(data, labelled, text_files)
        return self.examples(self._corpora(files, labelled), self._scoring)

    def read_training(self, data: Sequence[str], *, at_server: bool = False) -> TextExamples:
        truncation = self.spec.server_truncation if at_server else self.spec.truncation
        files = find_parts(data, text_files).to_train()
        return self._to_train_on(self._corpora(files), truncation)

    def read_held_out(self, data: Sequence[str]) -> TextExamples | None:
        files = find_parts(data, text_files).held_out
        return self.examples(self._corpora(files), self._scoring) if files else None

    def examples(self, corpora: Sequence[Corpus], truncation: Truncation) -> TextExamples:
        return TextExamples(corpora, self.spec, self.encoder, truncation)

    def examples_of(self, inputs: Any) -> TextExamples:
        if not all(isinstance(text, str) for text in inputs):
            raise UsageError("A text model takes a list of strings.")
        texts = [text.strip().encode(errors="replace").decode() for text in inputs]
        return self.examples([Corpus(Path("Python"), texts, None, str)], self._scoring)

    def owners(self, data: Sequence[str]) -> list[str]:
        return list(map(str, find_parts(data, text_files).to_train()))

    def read_by_column(self, data: Sequence[str], name: str) -> tuple[TextExamples, list[str]]:
        corpora, cells = self._corpora(find_parts(data, text_files).to_train()), []
        for corpus in corpora:
            if corpus.sheet is None:
                raise UsageError(f"{corpus.path} has no columns, so none is {name}.")
            cells += corpus.sheet.column(name)
        return self._to_train_on(corpora, self.spec.truncation), cells

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        said, truth = (one_hot(x, len(self.spec.classes)) for x in (outputs.argmax(dim=1), targets))
        return super().scores(outputs, targets) | {"hits": said * truth, "mentions": said + truth}

    def conclude(self, means: dict[str, float]) -> dict[str, float]:
        """Macro F1 is over the classes that occur or are predicted."""
        counts = [
            (means.pop(f"hits.{number}", 0), means.pop(f"mentions.{number}", 0))
            for number in range(len(self.spec.classes))
        ]
        each = [2 * hits / mentions for hits, mentions in counts if mentions]
        return means | {"macro_f1": sum(each) / max(len(each), 1)}

    def predictions(self, outputs: Tensor) -> Iterator[dict[str, Any]]:
        return predicted_classes(outputs, self.spec.classes)

    def kept(
        self, data: Sequence[str], names: Sequence[str]
    ) -> Callable[[int, dict[str, Any]], dict[str, str]]:
        return kept_cells(map(self._sheet, files_to_score(data, False, text_files)), names)

    def export(self, model: nn.Module, to: str, out: Path) -> None:
        transformer: Any = model.transformer
        merged = transformer.merge_and_unload() if self.spec.lora else transformer
        write_pipeline(out, merged, self.encoder, self.spec)

    def _sheet(self, path: Path) -> Sheet:
        if (sheet := read_corpus(path, self._columns, labelled=False).sheet) is None:
            raise UsageError(f"--keep is for tables, and {path} has no columns.")
        return sheet

    def _to_train_on(self, corpora: Sequence[Corpus], truncation: Truncation) -> TextExamples:
        if not self._resumes:
            require_coverage(self.encoder, corpora)
        return self.examples(corpora, truncation)

    def _corpora(self, files: Sequence[Path], labelled: bool = True) -> list[Corpus]:
        corpora = [read_corpus(path, self._columns, labelled) for path in files]
        return corpora if labelled else [corpus._replace(labels=None) for corpus in corpora]
