"""What routing needs of an encoder."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]
Kind = Literal["default", "local", "endpoint"]

# Many encoders put all texts in one corner of their space. The mean of these, which have nothing else
# in common, finds the corner, and taking it away makes cosines comparable between encoders.
UNRELATED_TEXTS = (
    "The river froze early that year.",
    "Compile the module and link it.",
    "How many moons does it have?",
    "Stir in the flour, then bake.",
    "The court dismissed the appeal.",
    "Please raise my credit limit.",
    "She scored twice after half-time.",
    "Take one tablet with water.",
    "Returns a list of matching records.",
    "A sonata for cello and piano",
    "Which platform is the train on?",
    "The committee meets on Tuesdays.",
    "Replace the rear brake pads.",
    "My cat sleeps all afternoon.",
    "solve for the unknown angle",
    "Two bedrooms and a small garden",
    "今年的茶叶收成不错。",
    "请把合同扫描后存档。",
    "这部小说的结局是什么？",
    "电池充满需要两个小时。",
)


class Encoding(NamedTuple):
    """One text: a unit vector for the whole and, where the encoder gives them, an id and one for each token."""

    pooled: Floats
    ids: Integers
    tokens: Floats


class Encoder(Protocol):
    """`identity` differs between any two encoders whose vectors may differ. Any use may raise `EncoderDown`."""

    kind: Kind

    @property
    def identity(self) -> str: ...

    def fits(self, text: str, *, whole_request: bool = False) -> bool:
        """Whether `text` is short enough to be one window, or to be read in one pass as a whole request."""

    def encode_tools(self, texts: Sequence[str]) -> list[Encoding]: ...

    def encode_requests(self, texts: Sequence[str]) -> list[Encoding]: ...

    def close(self) -> None: ...


class EncoderDown(Exception):
    """The encoder cannot be used now, but may come back."""


def unit(vectors: Floats) -> Floats:
    lengths = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., np.newaxis]
    scaled: Floats = vectors / np.maximum(lengths, np.float32(1e-9))
    return scaled
