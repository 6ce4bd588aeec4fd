"""The training loop that the demo models' stages share."""

import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from tqdm import trange

from .scenes import COLOURS, SCENES, SHAPES, Scene
from .training_data import WORDINGS


class _WithoutBf16(TorchFunctionMode):
    """Keeps Muon in fp32. It would compute in bf16, which makes training ten times slower on a CPU that lacks it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is Tensor.bfloat16:
            return args[0].clone()
        return function(*args, **(kwargs or {}))


def fit(name: str, model: nn.Module, batch_loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Trains a model. Muon takes the inner weight matrices, since it needs far fewer steps, and Adam takes the rest."""
    inner = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 8]
    rest = [p for p in model.parameters() if all(p is not q for q in inner)]
    # Muon takes only matrices: give it views of the convolutions' own storage.
    matrices = [p.detach().view(len(p), -1) for p in inner]
    optimizers = [
        torch.optim.Muon(matrices, lr=rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=rate, betas=(0.9, 0.99), weight_decay=0, fused=True),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 100, 1, 1.5 * (1 - step / steps)))
        for optimizer in optimizers
    ]
    average = 0.0
    for step in (progress := trange(steps, desc=name, mininterval=20)):
        model.zero_grad()
        loss = batch_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for matrix, parameter in zip(matrices, inner, strict=True):
            matrix.grad = None if parameter.grad is None else parameter.grad.reshape(matrix.shape)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            with _WithoutBf16():
                optimizer.step()
            schedule.step()
        average += (loss.item() - average) / min(step + 1, 100)
        progress.set_postfix(loss=f"{average:.4f}", refresh=False)


def fit_text_encoder(encoder: nn.Module, last_tokens: Callable[[list[str]], Tensor], rng: random.Random) -> None:
    """Teaches the tokens after a prompt to sum it up. `last_tokens` encodes prompts, and returns those tokens."""
    choices = [[*COLOURS, None], [*SHAPES, None], [*COLOURS, None]]
    heads = nn.ModuleList(nn.Linear(encoder.config.hidden_size, len(words)) for words in choices)

    def batch_loss() -> Tensor:
        cases = [(rng.choice(SCENES), rng.choice(list(WORDINGS))) for _ in range(32)]
        tokens = last_tokens([wording.format(**scene._asdict()) for scene, wording in cases])
        losses = []
        for head, words, field in zip(heads, choices, Scene._fields, strict=True):
            labels = [words.index(_word_in_prompt(scene, field, text)) for scene, text in cases]
            targets = torch.tensor(labels)[:, None].expand(-1, tokens.shape[1])
            losses.append(functional.cross_entropy(head(tokens).transpose(1, 2), targets, label_smoothing=0.1))
        return torch.stack(losses).mean()

    fit("text encoder", nn.ModuleList([encoder, heads]), batch_loss, steps=800, rate=3e-3)


def _word_in_prompt(scene: Scene, field: str, wording: str) -> str | None:
    """Returns the scene's word for this field, or None if the wording leaves it out."""
    if "{" + field + "}" in wording:
        return getattr(scene, field)
    return None
