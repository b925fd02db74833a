"""Who a request to the gateway acts for, and what they may do there."""

from dataclasses import dataclass

from agent_reach.catalog.context import Context
from agent_reach.config import ReachConfig
from agent_reach.errors import ConfigError, DefinitionError
from agent_reach.sources.placeholders import Placeholders

APPROVE, WATCH = "reach:approve", "reach:stats"
SHORTEST_TOKEN = 16


@dataclass(frozen=True)
class Grant:
    """`approver` is the name under which this caller's decisions are recorded; None if it may make none.

    The owner, who holds the server's own token, may see everything.
    """

    context: Context
    approver: str | None
    is_owner: bool = False

    @property
    def may_watch(self) -> bool:
        return self.is_owner or WATCH in self.context.scopes


def grants_by_token(config: ReachConfig, owners_token: str, owner: Grant) -> dict[str, Grant]:
    if not owners_token:
        raise ConfigError("The setting token is blank.")
    grants = {owners_token: owner}
    for name, holder in config.tokens.items():
        try:
            token = Placeholders().fill(holder.token.get_secret_value()).strip()
        except DefinitionError as error:
            raise ConfigError(f"The token {name!r}: {error}") from None
        if len(token) < SHORTEST_TOKEN or token in grants:
            raise ConfigError(
                f"The token {name!r} must have {SHORTEST_TOKEN} characters or more, and be unlike the others."
            )
        if unknown := {scope for scope in holder.scopes if scope.startswith("reach:")} - {APPROVE, WATCH}:
            raise ConfigError(f"The token {name!r} has the scope {min(unknown)!r}. Ours are {APPROVE} and {WATCH}.")
        user = holder.user or name
        grants[token] = Grant(Context(user, holder.scopes), user if APPROVE in holder.scopes else None)
    return grants
