"""Runs a converted BERT-family model on the CPU."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from tokenizers import Tokenizer

from agent_reach.routing.encoders.encoder import Encoding, Floats, unit

WINDOW = 128

_WORKERS = min(4, os.cpu_count() or 1)
_BATCH = 8
# Every token's vector leans towards its sentence's. Taking some of that away leaves what is the token's own.
_SENTENCE_SHARE = 0.5


class LocalEncoder:
    def __init__(self, folder: Path) -> None:
        self.identity = folder.name
        self._folder = folder
        self._tokenize = _load_tokenizer(folder / "tokenizer.json")
        self._models: dict[int, Any] = {}
        self._model()

    def encode_tools(self, texts: Sequence[str]) -> list[Encoding]:
        rows = [self._ids(text) for text in texts]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))  # like lengths need little padding
        batches = [[rows[index] for index in order[at : at + _BATCH]] for at in range(0, len(order), _BATCH)]
        with ThreadPoolExecutor(_WORKERS) as pool:
            encodings = [encoding for batch in pool.map(self._forward, batches) for encoding in batch]
        return [encodings[index] for index in np.argsort(order)]

    def encode_request(self, text: str) -> Encoding:
        return self._forward([self._ids(text, 256)])[0]

    def _ids(self, text: str, window: int = WINDOW) -> list[int]:
        ids = self._tokenize(text[: window * 20])
        return ids if len(ids) <= window else [*ids[: window - 1], ids[-1]]

    def _forward(self, rows: list[list[int]]) -> list[Encoding]:
        hidden = np.asarray(self._model().forward_batch(rows).last_hidden_state)
        return [_encoding(ids, states[: len(ids)]) for ids, states in zip(rows, hidden, strict=True)]

    def _model(self) -> Any:
        # A fork has none of the model's threads. It loads its own, and keeps the old, which would hang if freed.
        if os.getpid() not in self._models:
            self._models[os.getpid()] = ctranslate2.Encoder(str(self._folder), intra_threads=1, inter_threads=_WORKERS)
        return self._models[os.getpid()]


@lru_cache(maxsize=4)
def load_local(folder: Path) -> LocalEncoder:
    """A model never changes and takes a second to load, so every `Reach` in the process shares it."""
    return LocalEncoder(folder)


def _encoding(ids: list[int], states: Floats) -> Encoding:
    inner = slice(1, -1) if len(ids) > 2 else slice(0, 1)  # without the two special tokens, unless they are all
    tokens = states[inner] - np.float32(_SENTENCE_SHARE) * states[inner].mean(axis=0)
    return Encoding(unit(states.mean(axis=0)), np.array(ids[inner], np.int32), unit(tokens))


def _load_tokenizer(path: Path) -> Callable[[str], list[int]]:
    tokenizer: Any = Tokenizer.from_file(str(path))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.x
        tokenizer.truncation = tokenizer.padding = None
        tokenizer = tokenizer.compile()
    else:
        tokenizer.no_truncation()
        tokenizer.no_padding()
    return lambda text: list(tokenizer.encode(text).ids)
