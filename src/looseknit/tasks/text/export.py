"""A text classifier as a folder that `transformers.pipeline` loads."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from looseknit.errors import UsageError
from looseknit.files.paths import list_folder, replacing
from looseknit.tasks.text.examples import Encoder
from looseknit.tasks.text.settings import TextSpec


def write_pipeline(out: Path, transformer: Any, encoder: Encoder, spec: TextSpec) -> None:
    if out.exists() and (not out.is_dir() or list_folder(out)):
        raise UsageError(f"{out} is in the way. Name a new or empty folder.")
    config = transformer.config
    config.id2label = dict(enumerate(spec.classes))
    config.label2id = {name: number for number, name in config.id2label.items()}
    if encoder.id_map is not None:  # a tokenizer cannot map its ids, so the embeddings move instead
        rows = transformer.get_input_embeddings().weight.detach()[encoder.id_map]
        transformer.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows, freeze=False))
        config.vocab_size = len(rows)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=encoder.tokenizer,
        model_max_length=spec.max_length,
        pad_token=encoder.tokenizer.id_to_token(config.pad_token_id or 0),
        model_input_names=["input_ids", "attention_mask"],
    )
    with tempfile.TemporaryDirectory() as draft:
        transformer.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for file in Path(draft).iterdir():
            with replacing(out / file.name) as copy:
                shutil.copyfile(file, copy)
