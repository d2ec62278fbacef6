"""Reading and writing Transformers' models. No code is ever taken from a hub, folder or server."""

import contextlib
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from tokenizers import Tokenizer

from looseknit.errors import UsageError, require_extra
from looseknit.files.paths import list_folder, replacing

_NAMES_CODE = ("auto_map", "quantization", "implementation", "custom", "kernel", "_path")
_OF_THE_SOURCE = ("architectures", "id2label", "label2id", "dtype", "transformers_version")
_OF_A_MODEL = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.jinja"
    r"|(adapter_config|added_tokens|generation_config|special_tokens_map)\.json"
)
_FAILURES = (OSError, ValueError, TypeError, AttributeError, ImportError, RuntimeError)


def fetch(name: str, from_scratch: str) -> tuple[dict[str, Any], Any]:
    """A pretrained model's architecture, and its tokenizer as Transformers has it."""
    with loading(name, from_scratch):
        architecture = fetch_architecture(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        size = tokenizer.backend_tokenizer.get_vocab_size()
    if size <= len(tokenizer.all_special_tokens):
        raise UsageError(f"--model {name} has no tokenizer. Put its files in that folder.")
    return architecture, tokenizer


def fetch_architecture(name: str) -> dict[str, Any]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    return _without_code({k: v for k, v in config.to_dict().items() if k not in _OF_THE_SOURCE})


def config_of(architecture: dict[str, Any], **more: Any) -> Any:
    return transformers.AutoConfig.for_model(**_without_code(architecture), **more)


def classifier(kind: Any, architecture: dict[str, Any], classes: int, weights: str | None) -> Any:
    """Of an `AutoModel` kind. `weights` is the name or folder of a pretrained model."""
    config = config_of(architecture, num_labels=classes)
    if weights is None:
        return kind.from_config(config, trust_remote_code=False, dtype=torch.float32)
    return kind.from_pretrained(
        weights,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,  # a head for other classes
        trust_remote_code=False,
        use_safetensors=True,
    )


def with_adapters(transformer: Any, rank: int, whole: list[str] | None = None) -> Any:
    """Frozen, with LoRA on its linear layers. The modules named in `whole` train as they are."""
    require_extra("lm", "peft")
    import peft

    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", modules_to_save=whole
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # it sets that itself, for GPT-2
        return peft.get_peft_model(transformer, config)


@contextlib.contextmanager
def loading(name: str, from_scratch: str) -> Iterator[None]:
    """`from_scratch` is the task's own model, for the message."""
    transformers.logging.set_verbosity_error()  # a new head is expected
    transformers.logging.disable_progress_bar()
    try:
        yield
    except UsageError:
        raise
    except (*_FAILURES, SafetensorError) as error:
        reason = str(error).strip().split("\n")[0][:300]
        raise UsageError(
            f"The model {name} cannot be loaded: {reason} Give --model a Hugging Face name or "
            f"folder with safetensors weights, or {from_scratch} to start from scratch."
        ) from None


def write_folder(out: Path, transformer: Any, tokenizer: Tokenizer, **of_tokenizer: Any) -> None:
    """For `from_pretrained`, in place of any model that is there."""
    transformers.logging.disable_progress_bar()
    inputs = ["input_ids", "attention_mask"]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, model_input_names=inputs, **of_tokenizer
    )
    with tempfile.TemporaryDirectory() as draft:
        transformer.save_pretrained(draft)
        wrapped.save_pretrained(draft)
        for file in Path(draft).iterdir():
            with replacing(out / file.name) as copy:
                shutil.copyfile(file, copy)
        for old in list_folder(out):  # they would be loaded as part of this one
            if _OF_A_MODEL.fullmatch(old.name) and not Path(draft, old.name).exists():
                (out / old.name).unlink()


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    suspect = {key for key in value if any(word in str(key) for word in _NAMES_CODE)}
    suspect -= {key for key in suspect if type(value[key]) is int}  # such as conv_kernel_size
    kept = (key for key in value if key not in suspect and not str(key).startswith("_"))
    return {key: _without_code(value[key]) for key in kept}
