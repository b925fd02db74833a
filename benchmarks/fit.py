"""Fits the weights in routing/weights.py, and shows how each does on a set that was left out of the fit.

python benchmarks/fit.py SETS [--encoder NAME] [--weights LOCAL ENDPOINT]
"""

import argparse
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from data import Set, read_sets
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from agent_reach import ReachConfig, Tool
from agent_reach.routing import weights as known_weights
from agent_reach.routing.encoders.loading import cache_folder, load_encoder
from agent_reach.routing.entries import Entry, read_entries
from agent_reach.routing.index import Index, Signals
from agent_reach.routing.reader import Reader
from agent_reach.routing.scoring import request_features, tool_features, weigh
from agent_reach.routing.vectors import VectorCache

QUERIES_FOR_EACH_VARIANT = 250


@dataclass
class Trial:
    """One request against one catalogue. `gold` marks the shortlisted tools that it needs, of `wanted` in all."""

    set_name: str
    variant: str
    signals: Signals
    gold: np.ndarray
    wanted: int


def run_trials(data: Set, others: list[Entry], config: ReachConfig) -> list[Trial]:
    """The whole catalogue, and samples of it with and without the gold tools, in the shapes that catalogues take."""
    reader = Reader(load_encoder(config), cache_folder(config))
    indexed = partial(Index, by_phrase="phrase" in reader.weights.score)
    entries, bare = (read_set(data, config, parameters=parameters) for parameters in (True, False))
    passages = {passage.text: passage for passage in reader.read([query.text for query in data.queries])}
    generator = random.Random(0)

    def trial(variant: str, index: Index, query) -> Trial:
        signals = index.measure(passages[query.text], np.ones(len(index.tools), bool))
        gold = np.array([index.tools[at].name in query.gold for at in signals.among])
        return Trial(data.name, variant, signals, gold, len(query.gold))

    whole = indexed(list(entries.values()))
    trials = [trial("whole", whole, query) for query in data.queries]
    for seed, (variant, size) in enumerate({"15": 15, "3": 3, "80": 80, "bare": 15, "mixed": 15}.items(), start=1):
        samples = list(data.samples(size, seed))
        for query, *catalogues in generator.sample(samples, min(len(samples), QUERIES_FOR_EACH_VARIANT)):
            for names in catalogues:
                chosen = [(bare if variant == "bare" else entries)[name] for name in names]
                if variant == "mixed":  # half of the other tools are from the other sets
                    swap = [name not in query.gold and generator.random() < 0.5 for name in names]
                    chosen = [generator.choice(others) if out else own for own, out in zip(chosen, swap, strict=True)]
                trials.append(trial(variant, indexed(chosen), query))
    return trials


def read_set(data: Set, config: ReachConfig, *, parameters: bool = True) -> dict[str, Entry]:
    encoder = load_encoder(config)
    tools = [Tool(t["name"], t["description"], t.get("parameters") if parameters else None) for t in data.tools]
    entries = read_entries(tools, encoder and VectorCache(encoder, cache_folder(config)))
    return {tool.name: entry for tool, entry in entries.items()}


def fit_score(trials: list[Trial], names: list[str]) -> dict[str, float]:
    """Each gold tool should be first, and above all in the first five. Every set counts alike."""
    trials = [trial for trial in trials if trial.variant == "whole"]
    sizes = {name: sum(trial.set_name == name for trial in trials) for name in {trial.set_name for trial in trials}}
    margins, rivals, shares = [], [], []
    for trial in trials:
        measures = np.array([trial.signals.measures[name] for name in names]).T
        for gold in np.flatnonzero(trial.gold):
            margins.append(measures - measures[gold])
            rivals.append(~trial.gold)
            shares.append(1 / trial.wanted / sizes[trial.set_name] / len(sizes))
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
        if trial.variant != "whole":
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
    def recall(trial: Trial, k: int) -> float:
        return trial.gold[np.argsort(-weigh(trial.signals.measures, weights.score))[:k]].sum() / trial.wanted

    def shows_nothing(trial: Trial) -> bool:
        features = request_features(trial.signals, weigh(trial.signals.measures, weights.score))
        return weigh(features, weights.fits) < np.log(weights.cutoff / (1 - weights.cutoff))

    whole, small = ([trial for trial in trials if trial.variant == variant] for variant in ("whole", "15"))
    at_1, at_5 = (np.mean([recall(trial, k) for trial in whole]) for k in (1, 5))
    rightly, wrongly = (np.mean([shows_nothing(t) for t in small if t.gold.any() == there]) for there in (False, True))
    return f"Recall@1 {at_1:.3f}, @5 {at_5:.3f}; nothing shown: {rightly:.0%} without gold, {wrongly:.1%} with"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path)
    parser.add_argument("--encoder", default=ReachConfig().encoder)
    parser.add_argument("--weights", nargs="+", default=["DEFAULT"], help="which tables to fit")
    arguments = parser.parse_args()
    config, sets = ReachConfig(encoder=arguments.encoder), read_sets(arguments.sets)
    entries = {data.name: list(read_set(data, config).values())[:200] for data in sets}
    trials = []
    for data in sets:
        trials += run_trials(
            data, [entry for name, own in entries.items() if name != data.name for entry in own], config
        )
    for name in arguments.weights:
        fit_and_report(trials, getattr(known_weights, name), sets)


def fit_and_report(trials: list[Trial], like, sets: list[Set]) -> None:
    weights = fit_all(trials, like)
    print(weights)
    for data in sets:
        own = [trial for trial in trials if trial.set_name == data.name]
        without = fit_all([trial for trial in trials if trial.set_name != data.name], like)
        print(f"{data.name}\n  in the fit: {report(own, weights)}")
        print(f"  left out:   {report(own, without)}")


if __name__ == "__main__":
    main()
