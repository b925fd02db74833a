"""Tunes the default encoder on data/, and saves the change in its weights as a low-rank update.

python training/train.py [--output FILE] [--epochs 2] [--threads 2]

Each step ranks one domain's tools for some of its requests, by the two measures that count most in routing. A second
loss holds the vectors of ordinary texts near those of the base model, so that it forgets little.
"""

import argparse
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup

BASE_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
HERE = Path(__file__).parent
OUTPUT = HERE.parent / "src/agent_reach/routing/encoders/update.safetensors"
ORDINARY_TEXTS = HERE / "data/documented_apis.jsonl"

LEARNING_RATE = 1e-4
REQUESTS_IN_A_STEP = 60
ORDINARY_TEXTS_IN_A_STEP = 8
COVERAGE_WEIGHT, POOLED_WEIGHT = 16, 9
DRIFT_WEIGHT = 4
SENTENCE_SHARE = 0.5  # as in routing/encoders/local.py
RANK = 64
TEXTS_IN_A_PASS = 16


class Batch(NamedTuple):
    """`answers` holds, for each request, the position of its tool."""

    tools: list[str]
    requests: list[str]
    answers: list[int]


class Vectors(NamedTuple):
    """Unit vectors for each text and for each of its tokens. `mask` is false for padding and special tokens."""

    pooled: Tensor
    tokens: Tensor
    ids: Tensor
    mask: Tensor


class Encoder:
    """The model in PyTorch, giving the same vectors as `LocalEncoder`."""

    def __init__(self) -> None:
        self.model = AutoModel.from_pretrained(BASE_MODEL, add_pooling_layer=False).eval()  # no dropout
        self.model.embeddings.requires_grad_(False)
        self._tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)

    def __call__(self, texts: list[str]) -> Vectors:
        batch = self._tokenizer(texts, padding=True, truncation=True, max_length=96, return_tensors="pt")
        ids, present = batch["input_ids"], batch["attention_mask"].bool()
        states = self._states(ids, present)
        mask = present & (ids != self._tokenizer.cls_token_id) & (ids != self._tokenizer.sep_token_id)
        tokens = states - SENTENCE_SHARE * mean(states, mask)[:, None]
        return Vectors(unit(mean(states, present)), unit(tokens), ids, mask)

    def _states(self, ids: Tensor, present: Tensor) -> Tensor:
        """Texts of like length are run together, which saves most of the padding."""
        order, parts = present.sum(1).argsort(), []
        for rows in order.split(TEXTS_IN_A_PASS):
            width = int(present[rows].sum(1).max())
            states = self.model(ids[rows, :width], attention_mask=present[rows, :width]).last_hidden_state
            parts.append(functional.pad(states, (0, 0, 0, ids.shape[1] - width)))
        return torch.cat(parts)[order.argsort()]


def unit(vectors: Tensor) -> Tensor:
    return functional.normalize(vectors, dim=-1)


def mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def read_rows(*files: Path) -> list[dict]:
    return [json.loads(line) for file in files for line in file.read_text("utf-8").splitlines()]


def tool_text(row: dict, language: str) -> str:
    """As routing writes a tool: the words of its name, and its description."""
    name = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", row["name"])) or row["name"]
    return f"{name}: {row.get(language, '')}"


def batches_of(tools: list[dict], generator: random.Random) -> Iterator[Batch]:
    """Every request of a domain once. A tool is shown in either language, by its name alone, or as an example."""
    asked = [(request, at) for at, row in enumerate(tools) for request in row["requests"]]
    generator.shuffle(asked)
    count = max(1, round(len(asked) / REQUESTS_IN_A_STEP))
    for part in (asked[start::count] for start in range(count)):
        requests, language = [request for request, _ in part], generator.choice(["zh", "en"])
        texts = [tool_text(row, "" if generator.random() < 0.08 else language) for row in tools]
        if generator.random() < 0.2:  # hints and lessons compare a request with other requests
            examples = [[each for each in row["requests"] if each not in requests] for row in tools]
            texts = [generator.choice(own or [text]) for own, text in zip(examples, texts, strict=True)]
        yield Batch(texts, requests, [at for _, at in part])


def ranking_loss(encoder: Encoder, batch: Batch) -> Tensor:
    tools, requests = encoder(batch.tools), encoder(batch.requests)
    cosines = torch.einsum("rid,tjd->rtij", requests.tokens, tools.tokens)
    best = cosines.masked_fill(~requests.mask[:, None, :, None], -1).amax(2)
    holders = (tools.ids[:, :, None, None] == tools.ids).any(3).sum(2)
    weights = torch.log1p(len(batch.tools) / (1 + holders)) * torch.log(tools.ids + 2) * tools.mask
    coverage = (best * weights).sum(2) / weights.sum(1)
    scores = COVERAGE_WEIGHT * coverage + POOLED_WEIGHT * requests.pooled @ tools.pooled.T
    return functional.cross_entropy(scores, torch.tensor(batch.answers))


def drift_loss(encoder: Encoder, base: Encoder, texts: list[str]) -> Tensor:
    now = encoder(texts)
    with torch.no_grad():
        before = base(texts)
    tokens = 1 - (now.tokens * before.tokens).sum(2)[now.mask].mean()
    return tokens + 1 - (now.pooled * before.pooled).sum(1).mean()


def train(encoder: Encoder, base: Encoder, epochs: int) -> None:
    generator, domains = random.Random(0), defaultdict(list)
    for row in read_rows(*sorted(HERE.glob("data/*.jsonl"))):
        domains[row["domain"]].append(row)
    ordinary = [
        text
        for row in read_rows(ORDINARY_TEXTS)
        for text in (tool_text(row, "en"), tool_text(row, "zh"), *row["requests"])
    ]
    batches = []
    for _ in range(epochs):
        epoch = [batch for tools in domains.values() for batch in batches_of(tools, generator)]
        batches += generator.sample(epoch, len(epoch))
    weights = [weight for weight in encoder.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, LEARNING_RATE, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, len(batches) // 20, len(batches))
    started, losses = time.monotonic(), []
    for step, batch in enumerate(batches, start=1):
        ranking = ranking_loss(encoder, batch)
        drift = drift_loss(encoder, base, generator.sample(ordinary, ORDINARY_TEXTS_IN_A_STEP))
        (ranking + DRIFT_WEIGHT * drift).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append((ranking.item(), drift.item()))
        if step % 20 == 0:
            ranking, drift = torch.tensor(losses[-20:]).mean(0).tolist()
            minutes = (time.monotonic() - started) / 60
            print(f"{step}/{len(batches)}: ranking {ranking:.3f}, drift {drift:.3f}, {minutes:.0f} min", flush=True)


def low_rank_update(encoder: Encoder, base: Encoder) -> dict[str, Tensor]:
    """A matrix changes by `left @ diag(scale) @ right`, with both factors in 8 bits. A vector changes by `change`."""
    update, before = {}, base.model.state_dict()
    for name, weight in encoder.model.named_parameters():
        if not weight.requires_grad:
            continue
        change = weight.detach() - before[name]
        if change.ndim == 1:
            update[f"{name}:change"] = change.half()
            continue
        left, values, right = torch.linalg.svd(change, full_matrices=False)
        left, right = left[:, :RANK], right[:RANK]
        left_step, right_step = left.abs().amax(0) / 127, right.abs().amax(1) / 127
        update[f"{name}:left"] = (left / left_step).round().to(torch.int8).contiguous()
        update[f"{name}:right"] = (right / right_step[:, None]).round().to(torch.int8).contiguous()
        update[f"{name}:scale"] = values[:RANK] * left_step * right_step
    return update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=OUTPUT)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    encoder, base = Encoder(), Encoder()
    train(encoder, base, arguments.epochs)
    save_file(low_rank_update(encoder, base), arguments.output)


if __name__ == "__main__":
    main()
