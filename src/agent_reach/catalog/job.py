"""What a running job and whoever watches it tell each other."""

from dataclasses import dataclass


@dataclass
class Job:
    """`noticed` is true once the tool has seen that it is `cancelled`, so that its returning is no success."""

    progress: str = ""
    begun: bool = False
    cancelled: bool = False
    noticed: bool = False
