"""Gets a model from a folder or the Hugging Face Hub, and keeps it converted in the cache."""

import hashlib
import os
import re
import shutil
import tempfile
from pathlib import Path

from filelock import FileLock

from agent_reach.routing.encoders.recipe import Recipe

# Raise this when the same checkpoint would be converted differently.
_CONVERSION = 2
_NEEDED = ("model.safetensors", "tokenizer.json", "config.json")


def prepared_model(name: str, cache: Path) -> Path:
    """A folder with the converted model and its tokenizer. Once it exists, the network is left alone."""
    folder = Path(name).expanduser()
    is_local = folder.is_dir()
    if not is_local and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError("there is no such folder")
    stamp = _stamp(folder.resolve()) if is_local else name
    key = hashlib.sha256(f"{_CONVERSION} {stamp}".encode()).hexdigest()[:16]
    target = cache / "models" / f"{folder.name}-{key}"
    if not target.is_dir():
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not target.is_dir():
                _prepare(folder if is_local else _download(name), name, target)
    return target


def _stamp(folder: Path) -> object:
    files = sorted([*folder.glob("*.json"), *folder.glob("*/*.json"), *folder.glob("*.safetensors")])
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model.safetensors", "*_Dense/model.safetensors"]
    # The Hub's client reads HF_ENDPOINT only when it is imported, which a program may have done before setting it.
    return Path(snapshot_download(name, allow_patterns=wanted, endpoint=os.environ.get("HF_ENDPOINT") or None))


def _prepare(source: Path, name: str, target: Path) -> None:
    from agent_reach.routing.encoders.convert import convert

    if missing := [file for file in _NEEDED if not (source / file).is_file()]:
        raise FileNotFoundError(f"it has no {' or '.join(missing)}")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        building = Path(scratch, "model")
        building.mkdir()
        convert(source, building)
        shutil.copyfile(source / "tokenizer.json", building / "tokenizer.json")
        recipe = Recipe.of(source, name)
        recipe.save(building)
        for number, (layer, _) in enumerate(recipe.dense):
            shutil.copyfile(source / layer / "model.safetensors", building / f"dense-{number}.safetensors")
        building.rename(target)  # so that nobody ever sees half a model
