"""A text classifier as a folder that `transformers.pipeline` loads."""

from pathlib import Path
from typing import Any

import torch

from looseknit.tasks.hugging_face import write_folder
from looseknit.tasks.text.encoder import Encoder
from looseknit.tasks.text.settings import TextSpec


def write_pipeline(out: Path, transformer: Any, encoder: Encoder, spec: TextSpec) -> None:
    config = transformer.config
    config.id2label = dict(enumerate(spec.classes))
    config.label2id = {name: number for number, name in config.id2label.items()}
    if encoder.id_map is not None:  # a tokenizer cannot map its ids, so the embeddings move instead
        rows = transformer.get_input_embeddings().weight.detach()[encoder.id_map]
        transformer.set_input_embeddings(torch.nn.Embedding.from_pretrained(rows, freeze=False))
        config.vocab_size = len(rows)
    padding = encoder.tokenizer.id_to_token(config.pad_token_id or 0)
    write_folder(
        out, transformer, encoder.tokenizer, model_max_length=spec.max_length, pad_token=padding
    )
