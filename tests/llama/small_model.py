"""A real, weak model on a real llama-server: SmolLM2 (Hugging Face, Apache-2.0), converted to GGUF once."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx2
import numpy as np
import safetensors
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 8192
HOME = Path(__file__).parents[2] / ".llama"
_MATRICES = gguf.GGMLQuantizationType.Q8_0  # a CPU writes several times faster with these than with 16 bits


@contextmanager
def serving():
    """Gives the server's base URL."""
    program = shutil.which("llama-server", path=f"{HOME / 'env/bin'}{os.pathsep}{os.environ['PATH']}")
    if program is None:
        raise RuntimeError("llama-server is not installed. `make test-llama` installs it with micromamba.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Its threads spin while they wait for each other, so on a busy machine two are far slower than one.
    options = f"--host 127.0.0.1 --port {port} --ctx-size {WINDOW} --threads 1 --parallel 1 --jinja --offline".split()
    command = [program, "--model", converted(), *options]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            if not _comes_up(server, f"http://127.0.0.1:{port}/health"):
                log.seek(0)
                raise RuntimeError(f"llama-server did not start:\n{log.read()}")
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _comes_up(server, health):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if httpx2.get(health, trust_env=False).is_success:
                return True
        time.sleep(0.2)
    return False


def converted():
    target = HOME / "smollm2-135m-instruct-q8.gguf"
    if not target.exists():
        HOME.mkdir(exist_ok=True)
        folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
        config = _read(folder / "config.json")
        writer = gguf.GGUFWriter(partial := target.with_suffix(".partial"), "llama")
        _add_shape(writer, config)
        _add_tokenizer(writer, folder, config)
        _add_weights(writer, folder, config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        partial.replace(target)
    return target


def _add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_tokenizer(writer, folder, config):
    tokenizer = _read(folder / "tokenizer.json")
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read(folder / "tokenizer_config.json")["chat_template"])


def _add_weights(writer, folder, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        # NumPy has no bfloat16, which is the upper half of a float32.
        weights = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring rows, not the two halves of a head
            weights = weights.reshape(count, 2, -1, stored["shape"][1]).swapaxes(1, 2)
        kind = _MATRICES if len(stored["shape"]) == 2 else gguf.GGMLQuantizationType.F32
        packed = gguf.quantize(weights.reshape(stored["shape"]), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), packed, raw_dtype=kind)


def _read(path):
    return json.loads(path.read_text("utf-8"))
