"""A model as text: a line for each feature, in order of id."""

from pathlib import Path

import numpy as np

from looseknit.files.paths import replacing
from looseknit.fm.command import read_run
from looseknit.fm.engine import Engine, batches_of
from looseknit.fm.kernels.gradients import Objective
from looseknit.fm.model import Model
from looseknit.fm.model_file import Folded
from looseknit.fm.trained import load_weights
from looseknit.runs.folder import RunFolder

_LINES_AT_ONCE = 1 << 14


def export_text(folder: RunFolder, out: Path) -> None:
    spec = read_run(folder)[1]
    model = Model(spec.dim)
    load_weights(folder, Engine(model, threads=1))
    folded = Folded(model, Objective(spec.loss == "logistic"))
    with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        file.write(f"# A factorization machine with {spec.loss} loss and {spec.dim} factors.\n")
        file.write("# id, w, then the factors of a feature that has them\n")
        file.write(f"intercept\t{np.float32(folded.intercept)!s}\n")
        for slots in batches_of(1 + np.argsort(model.index.ids[1:]), _LINES_AT_ONCE):
            factored = model.parameters.cells["row"][slots] > 0
            factors = iter(folded.V(slots[factored]))
            for id, w, has in zip(folded.ids(slots), folded.w(slots), factored, strict=True):
                file.write("\t".join(map(str, (id, w, *(next(factors) if has else ())))) + "\n")
