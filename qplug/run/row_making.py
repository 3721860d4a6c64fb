"""Says how a row's model is made: as a command for the user, and as a job for a worker."""

from __future__ import annotations

from dataclasses import dataclass

from qplug.run.calibration_use import without_calibration
from qplug.run.command import for_quantizing, quantize_command
from qplug.run.inspection import UNCOMPRESSED, Candidate
from qplug.run.jobs import Facts, Measure, MeasureInRuntime, ModelSpec, Quantize
from qplug.run.travel import model_for
from qplug.workers.interface import Pool

_FLOAT = Candidate(UNCOMPRESSED)


@dataclass(frozen=True)
class Making:
    """The command and the job have the same flags, so the command writes the very file that was measured.

    format: the export format of the row's runtime, or `None` in torch.
    """

    model: ModelSpec
    facts: Facts
    format: str | None
    is_calibrated: bool

    def command(self, row: Candidate) -> str:
        variant = _FLOAT if row.is_baseline else row
        # An export keeps the model's own dtype, where torch may have measured it in another.
        cast = self.model.dtype if self.format else self.facts.cast
        return quantize_command(self._flags(variant), variant, cast, self.format)

    def in_runtime(self, job: Measure, pool: Pool) -> MeasureInRuntime:
        row = job.candidate
        assert row is not None

        def export(variant: Candidate, out: str) -> Quantize:
            model = model_for(pool, self._flags(variant))
            return Quantize(
                model, variant, out, job.scratch, offload=False, format=self.format, is_measured=True
            )

        float_export = export(_FLOAT, str(pool.scratch / f"float-{pool.slug(row.runtime)}"))
        return MeasureInRuntime(
            job, row, float_export, export(row, job.destination) if row.has_product else None
        )

    def _flags(self, variant: Candidate) -> ModelSpec:
        model = (
            self.model if self.is_calibrated and variant is not _FLOAT else without_calibration(self.model)
        )
        return for_quantizing(model, variant, self.facts.measuring_flags)
