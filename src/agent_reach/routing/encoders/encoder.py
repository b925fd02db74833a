"""What routing needs of an encoder."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]


class Encoding(NamedTuple):
    """One text: a unit vector for the whole, and an id and a unit vector for each of its tokens."""

    pooled: Floats
    ids: Integers
    tokens: Floats


class Encoder(Protocol):
    @property
    def identity(self) -> str:
        """Differs between any two encoders whose vectors may differ."""

    def encode_tools(self, texts: Sequence[str]) -> list[Encoding]: ...

    def encode_request(self, text: str) -> Encoding: ...


class EncoderUnavailable(Exception):
    """Says why the encoder cannot be used, and what to do about it."""


def unit(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., np.newaxis]
    scaled: Floats = vectors / np.maximum(lengths, np.float32(1e-9))
    return scaled
