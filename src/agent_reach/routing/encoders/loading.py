"""Opens the encoder that the settings name."""

import logging
from pathlib import Path

from platformdirs import user_cache_path

from agent_reach.config import KEYWORDS_ONLY, ReachConfig
from agent_reach.routing.encoders.encoder import Encoder

log = logging.getLogger("agent_reach.routing")

_ENDPOINT = "openai:"


def cache_folder(config: ReachConfig) -> Path:
    return (config.cache_dir or user_cache_path("agent-reach")).expanduser().absolute()


def load_encoder(config: ReachConfig) -> Encoder | None:
    """None for keywords only, and, after a warning, when it cannot be had."""
    if config.encoder == KEYWORDS_ONLY:
        return None
    try:
        if config.encoder.startswith(_ENDPOINT):
            from agent_reach.routing.encoders.endpoint import EndpointEncoder

            return EndpointEncoder(config.encoder.removeprefix(_ENDPOINT), config)

        from agent_reach.routing.encoders.download import prepared_model
        from agent_reach.routing.encoders.local import load_local

        return load_local(prepared_model(config.encoder, cache_folder(config)), config.encoder_prefixes)
    except Exception as error:  # the Hub, the tokenizer and the runtime each fail in their own way
        log.warning(
            "Cannot load the encoder %s: %s. Routing by keywords instead, which cannot match across languages. "
            "To fix this, check the name and the connection, set HF_ENDPOINT to a mirror of the Hugging Face Hub, "
            "or set encoder (REACH_ENCODER) to a folder that holds the model.",
            config.encoder,
            str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__,
        )
        return None
