"""Turns a BERT-family checkpoint into an int8 CTranslate2 model, without PyTorch."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from ctranslate2 import specs
from numpy.typing import NDArray
from safetensors.numpy import load_file

Weights = dict[str, NDArray[np.float32]]

_ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert")
_DISTILBERT_SETTINGS = {"n_layers": "num_hidden_layers", "n_heads": "num_attention_heads", "activation": "hidden_act"}
_OTHER_NAMES = {
    r"^(?:bert|roberta|distilbert)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^transformer\.": "encoder.",
    "q_lin": "self.query",
    "k_lin": "self.key",
    "v_lin": "self.value",
    "out_lin": "output.dense",
    "sa_layer_norm": "attention.output.LayerNorm",
    r"ffn\.lin1": "intermediate.dense",
    r"ffn\.lin2": "output.dense",
    "output_layer_norm": "output.LayerNorm",
}
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


def convert_model(source: Path, target: Path, update: Path | None = None) -> None:
    """Read `config.json` and `model.safetensors` in `source`, merge in `update`, and write the model into `target`."""
    config = json.loads((source / "config.json").read_bytes())
    config |= {ours: config[theirs] for theirs, ours in _DISTILBERT_SETTINGS.items() if theirs in config}
    _check_architecture(config)
    weights = _read_weights(source / "model.safetensors")
    if update is not None:
        _merge(load_file(update), weights)

    encoder = specs.TransformerEncoderSpec(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        pre_norm=False,
        activation=specs.Activation.GELU,
        layernorm_embedding=True,
        num_source_embeddings=2,
        embeddings_merge=specs.common_spec.EmbeddingsMerge.ADD,
    )
    _fill_embeddings(encoder, weights, config)
    for number, layer in enumerate(encoder.layer):
        _fill_layer(layer, weights, f"encoder.layer.{number}")

    model = specs.TransformerEncoderModelSpec(encoder)
    # The model is fed token ids, so its vocabulary only has to be of the right size.
    model.register_vocabulary([str(token) for token in range(len(encoder.embeddings[0].weight))])
    model.config.unk_token = "0"
    model.config.layer_norm_epsilon = config.get("layer_norm_eps", 1e-12)
    model.validate()
    model.optimize(quantization="int8")
    model.save(str(target))


def convert_tokenizer(source: Path, target: Path) -> None:
    """Write the default model's `tokenizer.json` as a sentencepiece model, which needs a sixth of the memory.

    The file that the model's authors publish is not used, since it has other ids and a folder may well lack it.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    tokenizer, model = json.loads(source.read_bytes()), ModelProto()
    special = {token["id"] for token in tokenizer["added_tokens"]}
    for number, (text, score) in enumerate(tokenizer["model"]["vocab"]):
        piece = model.pieces.add(piece=text, score=score)
        if number in special:
            piece.type = piece.UNKNOWN if number == tokenizer["model"]["unk_id"] else piece.CONTROL
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(tokenizer["normalizer"]["precompiled_charsmap"])
    target.write_bytes(model.SerializeToString())


def _merge(update: dict[str, NDArray[Any]], weights: Weights) -> None:
    """training/train.py writes the update: two factors and a scale for a matrix, and the whole change for a vector."""
    for name in weights:
        if f"{name}:change" in update:
            weights[name] = weights[name] + update[f"{name}:change"]
        elif f"{name}:scale" in update:
            weights[name] = weights[name] + (update[f"{name}:left"] * update[f"{name}:scale"]) @ update[f"{name}:right"]


def _check_architecture(config: dict[str, Any]) -> None:
    kind = config.get("model_type")
    if kind not in ("bert", "distilbert", *_ROBERTA_TYPES):
        raise ValueError(f"its architecture is {kind!r}; only BERT, DistilBERT and (XLM-)RoBERTa models can be run")
    if config.get("hidden_act") != "gelu" or config.get("position_embedding_type", "absolute") != "absolute":
        raise ValueError("only models with GELU and absolute positions can be run")


def _read_weights(path: Path) -> Weights:
    weights: Weights = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):  # type: ignore[no-untyped-call]
        if tensor["dtype"] == "BF16":  # NumPy lacks this type, which is the upper half of a float32
            values = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif tensor["dtype"] in _FLOAT_TYPES:
            values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]])
        else:
            continue
        for theirs, ours in _OTHER_NAMES.items():
            name = re.sub(theirs, ours, name)
        weights[name] = values.astype(np.float32, copy=False).reshape(tensor["shape"])
    return weights


def _fill_embeddings(encoder: Any, weights: Weights, config: dict[str, Any]) -> None:
    # RoBERTa counts positions from just after its padding id.
    first_position = config["pad_token_id"] + 1 if config["model_type"] in _ROBERTA_TYPES else 0
    encoder.scale_embeddings = False
    encoder.embeddings[0].weight = weights["embeddings.word_embeddings.weight"]
    no_types = np.zeros_like(weights["embeddings.word_embeddings.weight"][:2])  # DistilBERT has none
    encoder.embeddings[1].weight = weights.get("embeddings.token_type_embeddings.weight", no_types)
    encoder.position_encodings.encodings = weights["embeddings.position_embeddings.weight"][first_position:]
    _fill_norm(encoder.layernorm_embedding, weights, "embeddings.LayerNorm")


def _fill_layer(layer: Any, weights: Weights, at: str) -> None:
    attention = layer.self_attention
    _fill_linear(attention.linear[0], weights, *(f"{at}.attention.self.{part}" for part in ("query", "key", "value")))
    _fill_linear(attention.linear[1], weights, f"{at}.attention.output.dense")
    _fill_norm(attention.layer_norm, weights, f"{at}.attention.output.LayerNorm")
    _fill_linear(layer.ffn.linear_0, weights, f"{at}.intermediate.dense")
    _fill_linear(layer.ffn.linear_1, weights, f"{at}.output.dense")
    _fill_norm(layer.ffn.layer_norm, weights, f"{at}.output.LayerNorm")


def _fill_linear(linear: Any, weights: Weights, *names: str) -> None:
    linear.weight = np.concatenate([weights[f"{name}.weight"] for name in names])
    linear.bias = np.concatenate([weights[f"{name}.bias"] for name in names])


def _fill_norm(norm: Any, weights: Weights, name: str) -> None:
    norm.gamma = weights[f"{name}.weight"]
    norm.beta = weights[f"{name}.bias"]
