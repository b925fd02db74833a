"""Fits the weights in routing/scoring.py, and shows how each does on a set that was left out of the fit.

python benchmarks/fit.py SETS [SETS ...] [--encoder NAME] [--weights LOCAL ENDPOINT]
"""

import argparse
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from data import Query, Set, read_sets
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from agent_reach import ReachConfig, Tool
from agent_reach.routing import scoring
from agent_reach.routing.documents import ToolDocument, documents_of
from agent_reach.routing.encoders.base import cache_folder, load_encoder
from agent_reach.routing.featurizer import Featurizer
from agent_reach.routing.hints import NO_HINT, read_hints
from agent_reach.routing.index import Index, Signals
from agent_reach.routing.scoring import request_features, tool_features, weigh
from agent_reach.routing.vectors import VectorCache

QUERIES_FOR_EACH_VARIANT = 100
FULL_SET = 300  # requests
WHOLE = ("whole", "hinted")


@dataclass
class Trial:
    """One request against one catalogue. `gold` marks the shortlisted tools that it needs, of `wanted` in all."""

    set_name: str
    variant: str
    signals: Signals
    gold: np.ndarray
    wanted: int


def run_trials(data: Set, others: list[ToolDocument], config: ReachConfig) -> list[Trial]:
    """The whole catalogue, and samples of it with and without the gold tools, in the shapes that catalogues take."""
    featurizer = Featurizer(load_encoder(config), cache_folder(config))
    data = replace(data, queries=rankable(data))
    entries, bare = (read_set(data, config, parameters=parameters) for parameters in (True, False))
    passages = {passage.text: passage for passage in featurizer.read([query.text for query in data.queries])}
    generator = random.Random(0)

    def trial(variant: str, index: Index, query) -> Trial:
        signals = index.measure(passages[query.text], np.ones(len(index.tools), bool))
        gold = np.array([index.tools[at].name in query.gold for at in signals.among])
        return Trial(data.name, variant, signals, gold, len(query.gold))

    def indexed(documents: Iterable[ToolDocument]) -> Index:
        return Index(list(documents), featurizer.weights.score)

    wholes = {"whole": indexed(entries.values())}
    shapes, sizes = {"bare": bare}, {"15": 15, "3": 3, "80": 80, "bare": 15, "mixed": 15}
    if data.hints:
        shapes["with hints"] = read_set(data, config, hints=read_hints(data.hints))
        wholes["hinted"], sizes["with hints"] = indexed(shapes["with hints"].values()), 40
    trials = [trial(variant, index, query) for variant, index in wholes.items() for query in data.queries]
    for seed, (variant, size) in enumerate(sizes.items(), start=1):
        samples = list(data.samples(size, seed))
        for query, *catalogues in generator.sample(samples, min(len(samples), QUERIES_FOR_EACH_VARIANT)):
            for names in catalogues:
                chosen = [shapes.get(variant, entries)[name] for name in names]
                if variant == "mixed":  # half of the other tools are from the other sets
                    swap = [name not in query.gold and generator.random() < 0.5 for name in names]
                    chosen = [generator.choice(others) if out else own for own, out in zip(chosen, swap, strict=True)]
                trials.append(trial(variant, indexed(chosen), query))
    return trials


def rankable(data: Set) -> list[Query]:
    """Ranking reads no history, and need not find a gold tool that another one brings along as its prerequisite."""
    hints = read_hints(data.hints) if data.hints else {}
    return [
        replace(
            query,
            gold=query.gold - {need for name in query.gold for need in hints.get(name, NO_HINT).needs} or query.gold,
        )
        for query in data.queries
        if not query.history
    ]


def read_set(data: Set, config: ReachConfig, *, parameters: bool = True, hints=None) -> dict[str, ToolDocument]:
    encoder = load_encoder(config)
    tools = [
        Tool(t["name"], t["description"], t["parameters"] if parameters else None, output_schema=t["output_schema"])
        for t in data.tools
    ]
    entries = documents_of(tools, hints or {}, encoder and VectorCache(encoder, cache_folder(config)))
    return {tool.name: entry for tool, entry in entries.items()}


def fit_score(trials: list[Trial], names: list[str]) -> dict[str, float]:
    """Each gold tool should be first, and above all in the first five. A set counts by its size, up to a point."""
    trials = [trial for trial in trials if trial.variant in WHOLE]
    sizes = {name: sum(trial.set_name == name for trial in trials) for name in {trial.set_name for trial in trials}}
    worth = {name: min(size, FULL_SET) for name, size in sizes.items()}
    margins, rivals, shares = [], [], []
    for trial in trials:
        measures = np.array([trial.signals.measures[name] for name in names]).T
        for gold in np.flatnonzero(trial.gold):
            margins.append(measures - measures[gold])
            rivals.append(~trial.gold)
            shares.append(worth[trial.set_name] / trial.wanted / sizes[trial.set_name] / sum(worth.values()))
    scale = np.std(margins, axis=(0, 1))
    margins, rivals, shares = np.array(margins) / scale, np.array(rivals), np.array(shares)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.exp(np.clip(margins @ weights, -30, 30)) * rivals
        beaten = odds / (1 + odds)
        total, place = odds.sum(axis=1, keepdims=True), beaten.sum(axis=1, keepdims=True)
        value = shares @ (0.1 * np.log1p(total) + np.log1p((place / 3) ** 2))[:, 0] + 0.003 * weights @ weights
        slope = 0.1 * odds / (1 + total) + beaten * (1 - beaten) * 2 * place / (9 + place**2)
        return value, np.einsum("g,gt,gtm->m", shares, slope, margins) + 0.006 * weights

    fitted = minimize(loss, np.full(len(names), 0.3), jac=True, method="L-BFGS-B").x / scale
    return dict(zip(names, fitted.round(1).tolist(), strict=True))


def fit_chance(rows: list[dict], answers: list[bool], names: list[str]) -> dict[str, float]:
    features = [[row[name] for name in names] for row in rows]
    model = LogisticRegression(C=25, fit_intercept=False, solver="newton-cholesky").fit(features, answers)
    return dict(zip(names, model.coef_[0].round(2).tolist(), strict=True))


def fit_all(trials: list[Trial], like):
    score = fit_score(trials, list(like.score))
    requests, fitting, tools, needed = [], [], [], []
    for trial in trials:
        scores = weigh(trial.signals.measures, score)
        if trial.variant not in WHOLE:
            requests.append(request_features(trial.signals, scores))
            fitting.append(trial.gold.any())
        if trial.gold.any():
            order = np.argsort(-scores)
            features = {
                name: np.broadcast_to(held, len(order))
                for name, held in tool_features(trial.signals, scores[order]).items()
            }
            tools += [{name: held[place] for name, held in features.items()} for place in range(min(8, len(order)))]
            needed += trial.gold[order][:8].tolist()
    fits = fit_chance(requests, fitting, list(like.fits))
    return like._replace(score=score, fits=fits, needed=fit_chance(tools, needed, list(like.needed)))


def report(trials: list[Trial], weights) -> str:
    def recall(trial: Trial) -> float:
        return trial.gold[np.argsort(-weigh(trial.signals.measures, weights.score))[:5]].sum() / trial.wanted

    by_variant = {variant: [recall(trial) for trial in trials if trial.variant == variant] for variant in WHOLE}
    return ", ".join(f"{variant} {np.mean(own):.3f}" for variant, own in by_variant.items() if own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--encoder", default=ReachConfig().encoder)
    parser.add_argument("--weights", nargs="+", default=["DEFAULT"], help="which tables to fit")
    arguments = parser.parse_args()
    config, sets = ReachConfig(encoder=arguments.encoder), [data for each in arguments.sets for data in read_sets(each)]
    entries = {data.name: list(read_set(data, config).values())[:200] for data in sets}
    trials = []
    for data in sets:
        trials += run_trials(
            data, [entry for name, own in entries.items() if name != data.name for entry in own], config
        )
    for name in arguments.weights:
        fit_and_report(trials, getattr(scoring, name), sets)


def fit_and_report(trials: list[Trial], like, sets: list[Set]) -> None:
    weights = fit_all(trials, like)
    print(weights)
    for data in sets:
        own = [trial for trial in trials if trial.set_name == data.name]
        without = fit_all([trial for trial in trials if trial.set_name != data.name], like)
        print(f"{data.name}: Recall@5 in the fit: {report(own, weights)}; left out: {report(own, without)}")


if __name__ == "__main__":
    main()
