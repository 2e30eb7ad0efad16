"""`nightmill calibrate`: gather evidence on labelled triples, and fit weights and cut-offs to it."""

import asyncio
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import polars as pl
from numpy.typing import NDArray

from .. import Context, UsageError, job
from .asking import violation_odds
from .calibration import FORMAT, Calibration
from .job import check_row
from .judge import model_identity
from .labels import read_label
from .methods import check_fingerprint, gather_evidence, main_fingerprint
from .metrics import area_under_curve
from .rules import load_rules
from .settings import CheckSettings, reasons_first
from .verdict import as_json
from .wording import make_triple

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

RIDGE = 5.0
FOLDS = 10
FEWEST_OF_EACH_LABEL = 10
# A check is kept if it vetoes enough triples, and few enough true ones, to be more than luck.
FEWEST_VETOES, LEAST_VETO_GAIN = 20, 0.01


def _check_labelled_row(row: dict[str, Any], settings: CheckSettings) -> None:
    if settings.decide == "text" or reasons_first(settings.method):
        raise UsageError("Only first-token scores can be calibrated: no chain of thought, no decide=text.")
    check_row(row, settings)
    if read_label(row["label"]) is None:
        raise UsageError("Every triple needs a label to calibrate on.")


@job(
    needs=["head", "relation", "tail", "label"],
    adds={"gold": bool, "evidence": str, "violations": str, "fitted_for": str},
    settings=CheckSettings,
    check_row=_check_labelled_row,
)
async def collect(row: dict[str, Any], ctx: Context[CheckSettings]) -> dict[str, Any]:
    settings = ctx.settings
    if settings.method == "auto":
        settings = replace(settings, method="ensemble" if settings.design == "all" else "zero-shot")
    rules = load_rules(settings.rules)
    triple = make_triple(rules, row["head"], row["relation"], row["tail"])
    checks = rules.checks("calibrated" if settings.constraints == "auto" else settings.constraints)

    async def identify() -> str:
        prompts = {relation: main_fingerprint(settings, relation) for relation in rules.relations}
        prompts |= {check.name: check_fingerprint(check) for some in checks.values() for check in some}
        return as_json(
            {
                "model": model_identity(ctx.model, ctx.backend),
                "checker_model": model_identity(settings.checker_model or ctx.model, ctx.backend),
                "method": settings.method,
                "design": settings.design,
                "prompts": prompts,
            }
        )

    own = checks[triple.relation]
    odds = asyncio.gather(*(violation_odds(ctx, check, triple, settings.checker_model) for check in own))
    evidence, violations = await asyncio.gather(gather_evidence(ctx, settings, triple), odds)
    return {
        "gold": read_label(row["label"]),
        "evidence": as_json(evidence),
        "violations": as_json({check.name: value for check, value in zip(own, violations, strict=True)}),
        "fitted_for": await ctx.once("fitted_for", identify),
    }


def logistic_regression(features: Floats, labels: Flags) -> tuple[Floats, float]:
    """Weights and bias by Newton's method, with a ridge on standardised features."""
    centre, spread = features.mean(0), np.maximum(features.std(0), 1e-6)
    rows = np.column_stack([(features - centre) / spread, np.ones(len(labels))])
    ridge = np.diag([RIDGE] * features.shape[1] + [1e-3])
    weights = np.zeros(rows.shape[1])
    for _ in range(20):
        chances = _sigmoid(rows @ weights)
        curvature = (rows.T * chances * (1 - chances)) @ rows + ridge
        weights -= np.linalg.solve(curvature, rows.T @ (chances - labels) + ridge @ weights)
    return weights[:-1] / spread, float(weights[-1] - weights[:-1] @ (centre / spread))


def _sigmoid(odds: Floats) -> Floats:
    return np.asarray((1 + np.tanh(odds / 2)) / 2)


def best_threshold(chances: Floats) -> float:
    """The cut with the best expected F1. The best observed F1 would follow the noise of a few labels.

    For calibrated chances that cut is half the best F1 (Lipton, Elkan and Naryanaswamy 2014).
    """
    ranked = np.sort(chances)[::-1]
    return float((ranked.cumsum() / (np.arange(1, len(ranked) + 1) + ranked.sum())).max())


def _f1(accepted: Flags, labels: Flags) -> float:
    return float(2 * (accepted & labels).sum() / max(1, accepted.sum() + labels.sum()))


class Fit:
    """The main score is fitted on the triples that no kept check vetoes."""

    def __init__(self, evidence: Floats, violations: Floats, labels: Flags, cuts: Floats) -> None:
        self.cuts = cuts
        passed = ~(violations > cuts).any(1)
        self.weights, self.bias = logistic_regression(evidence[passed], labels[passed])
        self.threshold = best_threshold(self.chances(evidence, violations))

    def chances(self, evidence: Floats, violations: Floats) -> Floats:
        return np.where((violations > self.cuts).any(1), 0.0, _sigmoid(evidence @ self.weights + self.bias))


def fit(evidence: Floats, violations: Floats, labels: Flags) -> Fit:
    """Adds each check in turn at its best cut-off, if it raises F1. NaN marks a check that does not apply."""

    def quality(candidate: Fit) -> float:
        return _f1(candidate.chances(evidence, violations) >= candidate.threshold, labels)

    best = Fit(evidence, violations, labels, np.full(violations.shape[1], np.inf))
    for index, odds in enumerate(violations.T):
        seen = odds[~np.isnan(odds)]
        cuts = {0.0, *np.quantile(seen, [0.5, 0.75]).tolist()} if len(set(seen)) > 2 else {0.0}
        candidates = [
            Fit(evidence, violations, labels, np.where(np.arange(len(best.cuts)) == index, cut, best.cuts))
            for cut in sorted(cuts)
            if FEWEST_VETOES <= (odds > cut).sum() < len(odds) - FEWEST_VETOES
        ]
        if candidates and quality(winner := max(candidates, key=quality)) >= quality(best) + LEAST_VETO_GAIN:
            best = winner
    return best


def _cross_validate(evidence: Floats, violations: Floats, labels: Flags) -> dict[str, float | None]:
    chances, accepted = np.zeros(len(labels)), np.zeros_like(labels)
    for fold in range(FOLDS):
        held = np.arange(len(labels)) % FOLDS == fold
        fitted = fit(evidence[~held], violations[~held], labels[~held])
        chances[held] = fitted.chances(evidence[held], violations[held])
        accepted[held] = chances[held] >= fitted.threshold
    auc = area_under_curve(pl.LazyFrame({"label": labels, "score": chances}), pl.col("score"))
    return {
        "cross_validated_f1": round(100 * _f1(accepted, labels), 2),
        "cross_validated_auc": auc and round(auc, 2),
    }


def _matrix(cells: pl.Series, missing: float) -> tuple[list[str], Floats]:
    rows = [msgspec.json.decode(cell) for cell in cells]
    names = sorted({name for row in rows for name in row})
    return names, np.array([[row.get(name, missing) for name in names] for row in rows])


def fit_calibration(table: pl.DataFrame, source: str) -> Calibration:
    """From the table of a `collect` run in which every row is ok."""
    labels = table["gold"].to_numpy()
    if min(labels.sum(), (~labels).sum()) < FEWEST_OF_EACH_LABEL:
        raise UsageError(f"A calibration needs at least {FEWEST_OF_EACH_LABEL} triples of each label.")
    names, evidence = _matrix(table["evidence"], 0.0)
    checks, violations = _matrix(table["violations"], np.nan)
    fitted = fit(evidence, violations, labels)
    return Calibration(
        format=FORMAT,
        **msgspec.json.decode(table["fitted_for"][0]),
        weights=dict(zip(names, fitted.weights.round(5).tolist(), strict=True)),
        bias=round(fitted.bias, 5),
        threshold=round(fitted.threshold, 5),
        vetoes={
            name: cut for name, cut in zip(checks, fitted.cuts.round(5).tolist(), strict=True) if cut < np.inf
        },
        fitted_on={"data": source, "triples": len(labels), **_cross_validate(evidence, violations, labels)},
    )
