"""What past requests say about this one.

The nearest of them vote, by ridge regression, so ten alike count little more than one, and a request
unlike any gets no vote at all. That is what leaves room for tools that have no history.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent_reach.routing.encoders.encoder import Floats
from agent_reach.state.example import Example

QUORUM = 3

_NEIGHBOURS = 48
_RIDGE = 0.3
_VOTE = 50.0  # points of score for a whole vote
_DOUBT = 1.1  # a tool with much history, none of it like this request, is that much less likely
_SAME_SUBJECT = 0.55
_SAME_REQUEST = 0.7


class Advice(NamedTuple):
    """`points` are for tools' scores, by name. `suggested` is a tool that too few other users vouch for."""

    points: dict[str, float]
    suggested: str | None


class Experience:
    """`vectors` has a row for each example."""

    def __init__(self, examples: Sequence[Example], vectors: Floats) -> None:
        self._examples = examples
        self._vectors = vectors
        self._from_owner = np.array([example.is_from_owner for example in examples])
        self._by_user: dict[str | None, list[int]] = defaultdict(list)
        self._taught: dict[str, int] = defaultdict(int)
        for position, example in enumerate(examples):
            self._by_user[example.user].append(position)
            self._taught[example.tool] += example.is_from_owner

    def doubt(self, tool: str) -> float:
        """Only the owner's examples count here, or one user could push a tool down for all."""
        return _DOUBT * math.log1p(self._taught.get(tool, 0))

    def advise(self, request: Floats, user: str | None, is_usable: Callable[[str], bool]) -> Advice:
        likeness = self._vectors @ request
        trusted = self._from_owner.copy()
        trusted[self._by_user.get(user, [])] = True
        others = _nearest(likeness, ~trusted, _SAME_SUBJECT)
        trusted[self._confirmed(others, likeness)] = True
        unconfirmed = (self._examples[at].tool for at in others if likeness[at] >= _SAME_REQUEST)
        suggested = next((tool for tool in unconfirmed if is_usable(tool)), None)
        return Advice(self._vote(_nearest(likeness, trusted, 0)[:_NEIGHBOURS], likeness), suggested)

    def _confirmed(self, nearest_first: list[int], likeness: Floats) -> list[int]:
        """One example of each user for each tool, less the nearest two: those who would steer come nearest.

        Both of those must have made much this request, or one user could enlist others who were merely on the subject.
        """
        users: dict[str, dict[str | None, int]] = defaultdict(dict)
        for position in nearest_first:
            users[self._examples[position].tool].setdefault(self._examples[position].user, position)
        quorums = [list(own.values()) for own in users.values() if len(own) >= QUORUM]
        return [at for own in quorums if likeness[own[QUORUM - 2]] >= _SAME_REQUEST for at in own[QUORUM - 1 :]]

    def _vote(self, voters: list[int], likeness: Floats) -> dict[str, float]:
        # A request that needed two tools is one voter with a whole vote for each.
        ballots: dict[str, tuple[int, set[str]]] = {}
        for position in voters:
            ballots.setdefault(self._examples[position].query, (position, set()))[1].add(self._examples[position].tool)
        positions = [position for position, _ in ballots.values()]
        vectors = self._vectors[positions]
        kernel = np.maximum(vectors @ vectors.T, 0) ** 2 + _RIDGE * np.eye(len(positions))
        points: dict[str, float] = defaultdict(float)
        for share, (_, tools) in zip(np.linalg.solve(kernel, likeness[positions] ** 2), ballots.values(), strict=True):
            for tool in tools:
                points[tool] += _VOTE * float(share)
        return {tool: total for tool, total in points.items() if total > 0}


def _nearest(likeness: Floats, among: NDArray[np.bool_], least: float) -> list[int]:
    positions = np.flatnonzero(among & (likeness > least))
    nearest: list[int] = positions[np.argsort(-likeness[positions], kind="stable")].tolist()
    return nearest
