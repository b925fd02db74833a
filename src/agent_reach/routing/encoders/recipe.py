"""How a sentence-transformers model wants to be used: its pooling, prefixes and window."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_FILE = "recipe.json"
_POOLINGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean", "pooling_mode_max_tokens": "max"}


@dataclass(frozen=True)
class Recipe:
    """`checkpoint` is the hash of the weights. Each of `dense` is the folder of a layer, and whether tanh follows."""

    checkpoint: str
    pooling: str
    dense: list[tuple[str, bool]]
    prefixes: tuple[str, str]
    window: int
    positions: int
    lower_case: bool

    @classmethod
    def of(cls, source: Path, name: str) -> "Recipe":
        config, own = _read(source / "config.json"), _read(source / "sentence_bert_config.json")
        modules = [(module["type"].rpartition(".")[2], module["path"]) for module in _read(source / "modules.json")]
        with (source / "model.safetensors").open("rb") as weights:
            checkpoint = hashlib.file_digest(weights, "sha256").hexdigest()
        pooling = _pooling(_read(source / dict(modules).get("Pooling", "1_Pooling") / "config.json"))
        dense = [(path, _ends_in_tanh(source / path)) for kind, path in modules if kind == "Dense"]
        positions = config.get("max_position_embeddings", 512) - 2
        window = min(own.get("max_seq_length") or positions, positions)
        prefixes = _prefixes(source, f"{name} {config.get('_name_or_path', '')}")
        return cls(checkpoint, pooling, dense, prefixes, window, positions, bool(own.get("do_lower_case")))

    @classmethod
    def load(cls, folder: Path) -> "Recipe":
        return cls(**_read(folder / _FILE))

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)), "utf-8")


def _pooling(config: dict[str, Any]) -> str:
    chosen = [_POOLINGS.get(key, key) for key, on in config.items() if key.startswith("pooling_mode_") and on]
    chosen = chosen or [config.get("pooling_mode", "mean")]
    if len(chosen) > 1 or chosen[0] not in _POOLINGS.values():
        raise ValueError(f"it pools by {' and '.join(map(str, chosen))}; only mean, cls and max can be run")
    return str(chosen[0])


def _ends_in_tanh(layer: Path) -> bool:
    activation = _read(layer / "config.json").get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Tanh", "Identity"):
        raise ValueError(f"its dense layer uses {activation}; only Tanh and Identity can be run")
    return bool(activation == "Tanh")


def _prefixes(source: Path, name: str) -> tuple[str, str]:
    """For requests and for tools. The E5 models need theirs, and say so only in prose."""
    prompts = _read(source / "config_sentence_transformers.json").get("prompts") or {}
    if not any(prompts.values()) and re.search(r"\be5-(?:small|base|large)", name):
        return "query: ", "passage: "
    return prompts.get("query") or "", prompts.get("document") or prompts.get("passage") or ""


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}
