"""Caches what is slow to compute about the catalogue: token costs, prerequisites and lint findings."""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from agent_reach import forks
from agent_reach.catalog.definitions import full_definition
from agent_reach.catalog.registry import Snapshot
from agent_reach.catalog.tool import Tool
from agent_reach.engine import Engine
from agent_reach.evals.lint import Finding, lint, lint_older_version
from agent_reach.reach import Reach
from agent_reach.routing.prerequisites import Prerequisites
from agent_reach.text import compact_json

SECONDS_FOR_LINT = 1.0

Findings = dict[str, list[Finding]]


class CatalogSummary:
    """The tools of one catalogue snapshot, in every version, with their scopes and costs."""

    def __init__(self, engine: Engine, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.tools = [tool for family in snapshot.families.values() for tool in family]
        self.scopes = sorted({scope for tool in self.tools for scope in tool.scopes})
        self._engine = engine

    @cached_property
    def costs(self) -> dict[Tool, int]:
        """The tokens of each tool's full definition, plus one for the comma that follows it."""
        return {tool: self._engine.count_tokens(compact_json(full_definition(tool))) + 1 for tool in self.tools}

    @cached_property
    def prerequisites(self) -> Prerequisites:
        """What each tool needs first, as routing works it out."""
        return Prerequisites(self._engine.router.index)


class CatalogInspector:
    """Keeps the summary and the lint findings of the catalogue, until the catalogue changes."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._engine = reach.engine
        self._summary: CatalogSummary | None = None
        self._linting: tuple[Snapshot, Future[Findings]] | None = None
        self._worker = ThreadPoolExecutor(1, "agent-reach-lint")
        self._lock = forks.Lock()

    @property
    def summary(self) -> CatalogSummary:
        """The summary of the current catalogue."""
        snapshot = self._engine.catalog.snapshot()
        summary = self._summary
        if summary is None or summary.snapshot is not snapshot:
            summary = self._summary = CatalogSummary(self._engine, snapshot)
        return summary

    def findings(self) -> Findings | None:
        """Return the lint findings by each tool's key, or None if lint is still running.

        Those about the whole catalogue have the empty key.
        Lint encodes every description, which can take long, so a page waits only `SECONDS_FOR_LINT` for it.
        """
        try:
            return self._begin_lint().result(SECONDS_FOR_LINT)
        except TimeoutError:
            return None
        except Exception:
            self._linting = None  # the next page tries again
            raise

    def _begin_lint(self) -> Future[Findings]:
        with self._lock:
            snapshot = self._engine.catalog.snapshot()
            if self._linting is None or self._linting[0] is not snapshot:
                self._linting = snapshot, self._worker.submit(self._lint, snapshot)
            return self._linting[1]

    def _lint(self, snapshot: Snapshot) -> Findings:
        families = snapshot.families
        by_key = defaultdict(list)
        for finding in lint(self._reach):  # it names a tool, and means the newest version
            by_key[families[finding.tool][0].key if finding.tool in families else finding.tool].append(finding)
        older = [tool for family in families.values() for tool in family[1:]]
        return by_key | {tool.key: lint_older_version(self._reach, tool) for tool in older}
