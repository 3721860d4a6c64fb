"""`report.json`: strict JSON in which what was not measured is absent."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from qplug.errors import UsageError, one_line
from qplug.json_format import Count, LimitError, decode_record, encode_record, read_json
from qplug.measure.judge import without_nonfinite
from qplug.report.document import Advice
from qplug.results import Report, Result

SCHEMA = 1


@dataclass(frozen=True)
class _Header:
    schema: Count


def to_json(report: Report, answer: Sequence[Advice] = ()) -> str:
    """The answer follows from the results, so it is written for scripts and never read back."""
    document = {
        "schema": SCHEMA,
        "kind": report.kind,
        "answer": [encode_record(advice) for advice in answer] or None,
        "environment": _known(report.environment),
        "workload": _known(report.workload),
        "warnings": list(report.warnings),
        "results": [encode_result(result) for result in report.results],
        "tuning": report.tuning and asdict(report.tuning),
    }
    return json.dumps(_known(document), indent=1, allow_nan=False) + "\n"


def encode_result(result: Result) -> dict[str, Any]:
    """One entry of `results`, as plain JSON values."""
    entry = encode_record(without_nonfinite(result), exclude={"metrics": {"__all__": {"name"}}})
    if result.layers:
        entry["layers"].setdefault("skipped", {})
    return entry | {
        "runtime": result.runtime,
        "warnings": entry.get("warnings", []),
        "metrics": entry.get("metrics", {}),
    }


def decode_result(entry: Any) -> Result:
    """The inverse of `encode_result`. Raises `ValueError` naming the field that is wrong."""
    return decode_record(Result, entry)


def read_report(path: str | os.PathLike[str]) -> Report:
    """Read a `report.json`, or the one in a folder. Fields that this version does not know are ignored."""
    file = Path(path, "report.json") if Path(path).is_dir() else Path(path)
    try:
        document = read_json(file, object_hook=_without_nulls)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except LimitError as error:
        raise UsageError(f"{file} is not a qplug report: it {error}") from error
    except ValueError as error:
        raise UsageError(f"{file} is not JSON ({one_line(error)}); give a report.json from --out") from error
    try:
        if (schema := decode_record(_Header, document).schema) != SCHEMA:
            fix = "upgrade qplug" if schema > SCHEMA else "run the comparison again"
            raise UsageError(f"{file} has schema {schema}, and this qplug reads schema {SCHEMA}; {fix}")
        return decode_record(Report, document)
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{file} is not a qplug report: {error}") from error


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if value is not None and (not isinstance(value, float) or math.isfinite(value))
    }
