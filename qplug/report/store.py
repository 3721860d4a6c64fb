"""`report.json`: strict JSON in which what was not measured is absent."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

from qplug.errors import UsageError, one_line
from qplug.records import Metric
from qplug.report.fields import Field
from qplug.results import LayerCounts, LayerError, Report, ReportKind, Result, Status, Tuning

SCHEMA = 1
NOT_FINITE = "the value was NaN or infinite"


def without_nonfinite(result: Result) -> Result:
    """The result with each NaN or infinite metric moved to `absent`, and such bounds and samples dropped."""
    kept = {
        name: replace(
            metric,
            low=_if_finite(metric.low),
            high=_if_finite(metric.high),
            stderr=_if_finite(metric.stderr),
            samples=tuple(filter(math.isfinite, metric.samples)),
        )
        for name, metric in result.metrics.items()
        if math.isfinite(metric.value)
    }
    lost = {name: NOT_FINITE for name in result.metrics if name not in kept}
    return replace(result, metrics=kept, absent={**result.absent, **lost})


def to_json(report: Report) -> str:
    document = {
        "schema": SCHEMA,
        "kind": report.kind,
        "environment": _known(report.environment),
        "workload": _known(report.workload),
        "warnings": list(report.warnings),
        "results": [encode_result(result) for result in report.results],
        "tuning": report.tuning and asdict(report.tuning),
    }
    return json.dumps(_known(document), indent=1, allow_nan=False) + "\n"


def encode_result(result: Result) -> dict[str, Any]:
    """One entry of `results`, as plain JSON values."""
    result = without_nonfinite(result)
    layers = result.layers and {"quantized": result.layers.quantized, "skipped": dict(result.layers.skipped)}
    entry = {
        "variant": result.variant,
        "case": result.case and dict(result.case),
        "status": result.status,
        "reason": result.reason,
        "implementation": result.implementation,
        "layers": layers,
        "notes": list(result.notes) or None,
        "warnings": list(result.warnings),
        "absent": dict(result.absent) or None,
        "metrics": {name: _encode_metric(metric) for name, metric in result.metrics.items()},
    }
    return _known(entry)


def decode_result(entry: Any) -> Result:
    """The inverse of `encode_result`. Raises `ValueError` naming the field that is wrong."""
    return _decode_result(Field(entry, "result"))


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a `report.json`, or the one in a folder. Fields that this version does not know are ignored."""
    file = Path(path, "report.json") if Path(path).is_dir() else Path(path)
    try:
        # Given bytes, the parser detects UTF-16 and byte-order marks, which PowerShell's `>` writes.
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON ({one_line(error)}); give a report.json from --out") from error
    try:
        root = Field(document, "")
        if (schema := root["schema"].count()) != SCHEMA:
            fix = "upgrade qplug" if schema > SCHEMA else "run the comparison again"
            raise UsageError(f"{file} has schema {schema}, and this qplug reads schema {SCHEMA}; {fix}")
        return _decode_report(root)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{file} is not a qplug report: {error}") from error


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }


def _encode_metric(metric: Metric) -> dict[str, Any]:
    entry = {
        "value": metric.value,
        "unit": metric.unit or None,
        "low": metric.low,
        "high": metric.high,
        "stderr": metric.stderr,
        "simulated": metric.simulated or None,
        "samples": list(metric.samples) or None,
    }
    return _known(entry)


def _decode_report(root: Field) -> Report:
    return Report(
        environment={key: field.value for key, field in root["environment"].items()},
        workload={key: field.value for key, field in root["workload"].items()},
        results=tuple(_decode_result(entry) for entry in root["results"].elements()),
        kind=root.get("kind", "run").choice(get_args(ReportKind)),
        warnings=root.get("warnings", []).texts(),
        tuning=root.optional("tuning", _decode_tuning),
    )


def _decode_result(entry: Field) -> Result:
    return Result(
        variant=entry["variant"].text(),
        status=entry["status"].choice(get_args(Status)),
        reason=entry.optional("reason", Field.text),
        implementation=entry.optional("implementation", Field.text),
        layers=entry.optional("layers", _decode_layers),
        metrics={name: _decode_metric(name, field) for name, field in entry.get("metrics", {}).items()},
        warnings=entry.get("warnings", []).texts(),
        notes=entry.get("notes", []).texts(),
        absent={name: field.text() for name, field in entry.get("absent", {}).items()},
        case=entry.optional("case", _decode_case),
    )


def _decode_case(case: Field) -> dict[str, str | int | float]:
    return {
        key: field.text() if isinstance(field.value, str) else field.number() for key, field in case.items()
    }


def _decode_layers(layers: Field) -> LayerCounts:
    skipped = {reason: field.count() for reason, field in layers.get("skipped", {}).items()}
    return LayerCounts(layers["quantized"].count(), skipped)


def _decode_metric(name: str, entry: Field) -> Metric:
    return Metric(
        name,
        entry["value"].number(),
        entry.get("unit", "").text(),
        low=entry.optional("low", Field.number),
        high=entry.optional("high", Field.number),
        stderr=entry.optional("stderr", Field.number),
        samples=tuple(sample.number() for sample in entry.get("samples", []).elements()),
        simulated=entry.get("simulated", False).flag(),
    )


def _decode_tuning(entry: Field) -> Tuning:
    return Tuning(
        objective=entry["objective"].text(),
        metric=entry["metric"].text(),
        limit=entry["limit"].number(),
        chosen=entry["chosen"].text(),
        recipe={glob: field.text() for glob, field in entry["recipe"].items()},
        worst_layers=tuple(
            LayerError(
                row["layer"].text(), row["variant"].text(), row["share"].number(), row["chosen"].text()
            )
            for row in entry["worst_layers"].elements()
        ),
        attempts=entry.get("attempts", []).texts(),
    )
