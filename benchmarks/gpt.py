"""The models of `language_loop.py`, as a user would write them, with no looseknit in them."""

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, CONTEXT, LAYERS, HEADS = 1024, 64, 3, 4


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.attend = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attend(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(width, bias=False)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.places.weight)
        return self.norm(x) @ self.tokens.weight.T


class Adapted(nn.Module):
    """A pretrained model, with adapters of rank 8 on its attention."""

    def __init__(self, name: str) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        super().__init__()
        adapters = LoraConfig(r=8, lora_alpha=16, fan_in_fan_out=True, target_modules=["c_attn"])
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), adapters)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def next_token_loss(model: nn.Module, windows: Tensor) -> Tensor:
    scores = model(windows[:, :-1])
    return functional.cross_entropy(scores.flatten(0, 1), windows[:, 1:].flatten())


class MuonAndAdamW(torch.optim.Optimizer):
    """Muon for the matrices inside the blocks, and AdamW for the rest, behind one `step`."""

    def __init__(self, model: GPT, lr: float) -> None:
        inner = [p for p in model.blocks.parameters() if p.dim() == 2]
        rest = [p for p in model.parameters() if not any(p is matrix for matrix in inner)]
        self._parts = [
            torch.optim.Muon(inner, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, lr, betas=(0.9, 0.95)),
        ]
        super().__init__([part.param_groups[0] for part in self._parts], {})
        for part, use_muon in zip(self._parts, (True, False), strict=True):
            part.state, part.param_groups[0]["use_muon"] = self.state, use_muon

    def step(self) -> None:
        for part in self._parts:
            part.step()
