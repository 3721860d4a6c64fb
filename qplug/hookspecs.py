"""The extension points. An implementation takes only the arguments that it wants, by name.

Backends are found in the entry-point group `qplug.backends`, models in `qplug.models`, metrics in
`qplug.metrics`, fusions in `qplug.fusions`, export formats in `qplug.formats`, formats that are only read in
`qplug.readers`, and runtimes in `qplug.runtimes`. Each plugin gets a manager of its own, so a backend's hooks
are called only for its own variants. Keep a hook module light, and import torch inside the hooks: listing
backends loads them all.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from qplug.codes import Codes
from qplug.export_format import ExportFormat, ModelCard
from qplug.records import (
    Backend,
    ChangedInput,
    Context,
    Export,
    ExportPlan,
    Metric,
    Plan,
    Settings,
    Skip,
    Statistics,
    Workload,
)
from qplug.runtime import ModelFacts, Runtime
from qplug.stored_model import StoredModel

if TYPE_CHECKING:
    import torch
    from torch import nn

    from qplug.graphs.decoder import Capture, Decoder, Sampler
    from qplug.measure.sessions import Session
    from qplug.methods.distillation import Trainable

hookspec = pluggy.HookspecMarker("qplug")
hookimpl = pluggy.HookimplMarker("qplug")


@hookspec(firstresult=True)
def qplug_describe_backend() -> Backend | None:
    """Say what the backend does, which options it takes and what it needs. Runs before any model loads.

    Without this hook a backend has no options of its own, and asks for no statistics.
    """


@hookspec(firstresult=True)
def qplug_plan_backend(options: Any, context: Context) -> Plan | Skip | None:
    """Settle the options that depend on the device or the data. Runs once, before the first layer.

    Return a `Plan`, whose options and statistics replace the described ones; `Skip(reason)` if the variant
    cannot run here at all; or `None` to go on as described. The options are saved with the model, so keep out
    of them what holds for only one device.
    """


@hookspec(firstresult=True)
def qplug_quantize_layer(
    layer: nn.Linear | nn.Conv2d, name: str, options: Any, statistics: Statistics | None
) -> nn.Module | Skip | None:
    """Compress one layer. Runs for each layer that passes the core's filters, without gradients.

    `layer` is a plain `nn.Linear` or `nn.Conv2d` with finite weights, and must not be changed. `options` is
    an instance of the backend's options dataclass, or `None` if it has none. `statistics` is `None` without
    calibration. Return the replacement module, or `Skip(reason)` to leave the layer as it is.

    A module that is no `qplug.QuantizedLinear` or `QuantizedConv2d` may give the bytes that it holds beside
    its tensors in `qplug_extra_bytes`. The core makes a linear one an instance of `nn.Linear`. A convolution
    takes a LoRA only if it is an `nn.Conv2d` whose class accepts that one's arguments.
    """


@hookspec(firstresult=True)
def qplug_quantize_layers(
    layers: Sequence[nn.Linear], names: Sequence[str], options: Any, statistics: Statistics | None
) -> list[nn.Module | Skip] | None:
    """Compress several linear layers of one shape at once, as `qplug_quantize_layer` would each of them.

    Runs for one projection of as many of a block's experts as the memory allows. Each tensor of `statistics`
    has one more axis in front, for the layers, and `samples` is the least of theirs. Return a list with a
    module or a `Skip` for each layer. A module must own its tensors, and hold no view of a stack. `None`
    means that these layers go to `qplug_quantize_layer` one at a time, as they do without this hook.
    """


@hookspec(firstresult=True)
def qplug_load_layer(
    layer: nn.Linear | nn.Conv2d, name: str, options: Any, tensors: Mapping[str, torch.Tensor]
) -> nn.Module | None:
    """Rebuild a saved layer. Runs in `qplug.load`, once for each layer that this backend compressed.

    `layer` is the original on the meta device: it gives the shape and the dtype, and holds no values.
    `tensors` is the `state_dict()` that the replacement had when it was saved, on the target device. Check
    them, and raise `ValueError` for a wrong shape or an index out of range. Return the finished module.
    Without this hook, qplug quantizes a random layer and replaces its tensors, which is slower.
    """


@hookspec(firstresult=True)
def qplug_adopt_codes(layer: nn.Linear, codes: Codes) -> tuple[str, nn.Module] | None:
    """Hold another tool's codes as they are. Runs for each compressed weight that a format plugin reads.

    `layer` has its bias, and its weight is on the meta device. `codes` are on the target device. Return the
    variant whose `qplug_load_layer` would rebuild the module, such as "int4:group=32", and the module. Return
    `None` for codes that it would change or run otherwise, and raise `ValueError` for damaged ones.
    """


@hookspec(firstresult=True)
def qplug_make_trainable(layer: nn.Module, options: Any) -> Trainable | Skip | None:
    """Offer a compressed layer for training. A backend with this hook takes the option `recover=STEPS`.

    Runs after all layers are compressed and before `qplug_finalize_model`. `layer` is what
    `qplug_quantize_layer` returned, on the device where it will train, and must not be changed: the core
    loads the form's `tensors()` into it afterwards, and trains its bias. `Skip(reason)` or `None` leaves the
    layer as it is.
    """


@hookspec(firstresult=True)
def qplug_finalize_model(model: nn.Module, options: Any) -> None:
    """Change the whole model in place, for work that spans layers. Runs after quantizing and after loading.

    What it does is not saved, so it must leave the model's `state_dict()` keys as they are.
    """


@hookspec
def qplug_fuse_model(model: nn.Module) -> None:
    """For a fusion plugin: give the blocks that it knows a quicker `forward`, in place.

    Runs after the backends have finalized a model in which some layer is `fusable`. Like
    `qplug_finalize_model` it must leave the keys of `state_dict()` as they are, and may run more than once.
    It also runs on the twin that `qplug.graphed` makes for replayed steps, which has `qplug_runs_steps`.
    """


@hookspec(firstresult=True)
def qplug_build_decoder(model: nn.Module, capture: Capture) -> Decoder | Skip | None:
    """For a fusion plugin: give the decode loop a language model's prefill and its step.

    Runs on the first call of `qplug.graphed(model).generate`, and again after the model has changed. Leave
    the model as it is. Return `None` for a family that is not this plugin's, and `Skip(reason)` for a model
    that the decoder would get wrong; the model's own step is then replayed, with a warning that says why.
    """


@hookspec(firstresult=True)
def qplug_build_sampler(
    logits: torch.Tensor, top_k: int | None, top_p: float | None, min_p: float | None
) -> Sampler | None:
    """For a fusion plugin: draw tokens as transformers does under these filters, but more quickly.

    Runs when `qplug.graphed(model).generate` samples with new settings. `logits` gives the shape and the
    device. The sampler is recorded in a CUDA graph. With `None`, torch's operators do the work.
    """


@hookspec(firstresult=True)
def qplug_plan_export(options: Any) -> ExportPlan | None:
    """For a backend that exports: name its reference variant, and say whether it needs a model.

    Runs before any model loads. `None` means that it needs the model and has no reference variant.
    """


@hookspec(firstresult=True)
def qplug_export_model(
    workload: Workload | None,
    options: Any,
    destination: Path,
    scratch: Path,
    settings: Settings,
    repeats: int,
) -> Export | Skip | None:
    """Write the whole model for another runtime, and measure it. Takes the place of `qplug_quantize_layer`.

    `destination` is an empty folder for the product. `scratch` is shared by this backend's variants in one
    run, which come one at a time and the reference first, so a conversion can be done once. `workload` is
    `None` if `qplug_plan_export` said that no model is needed. `repeats` is how many timings to take;
    0 means to write the product and measure nothing.
    """


@hookspec(firstresult=True)
def qplug_describe_format(
    model: nn.Module, companions: Mapping[str, Any], example: Any
) -> ExportFormat | None:
    """For an export format: say which variants it holds of this model, at how many bytes, and its defaults.

    Runs before the format's other hooks, on the float model or the compressed one. Raise `qplug.UsageError`
    for a model that it cannot hold at all. Without this hook a format cannot serve `qplug tune --export`.
    `example` is a batch that the model can be traced on, or `None`. `qplug_write_format` gets it too.
    """


@hookspec(firstresult=True)
def qplug_plan_format(
    model: nn.Module,
    companions: Mapping[str, Any],
    backend: str,
    options: Any,
    core_options: Mapping[str, str],
) -> Mapping[str, str] | None:
    """For an export format: the options that a variant must have for it, as users would type them.

    Runs in `qplug quantize --export` before anything is compressed, and in `qplug.export` to advise on a
    model that was refused. Raise `qplug.UsageError` for a backend, an architecture or a tokenizer that no
    option would mend. `None` means that the variant will do as it is. `core_options` has those that
    every backend takes, such as `embeddings`, as text and without the ones that are not set.
    """


@hookspec(firstresult=True)
def qplug_check_format(model: nn.Module, layers: Mapping[str, Codes]) -> Mapping[str, str] | None:
    """For an export format: map globs for the layers that it cannot hold to the reasons.

    Runs before calibration, on a draft that cannot be called. The codes have their true shapes and formats,
    but not their values. Raise `qplug.FormatError` if leaving layers float would not help.
    """


@hookspec(firstresult=True)
def qplug_write_format(
    model: nn.Module,
    layers: Mapping[str, Codes],
    companions: Mapping[str, Any],
    destination: Path,
    card: ModelCard,
    example: Any,
) -> None:
    """For an export format: write the model into the empty folder `destination`, and leave it unchanged.

    `layers` has the codes of each compressed layer, on the CPU, by the layer's name. They are unpacked anew
    each time that one is looked up. Raise `qplug.FormatError` with the reason if the format cannot hold them
    exactly. Whatever was written is then thrown away, and the user is told which variant would do.
    The core adds `card` to a folder as README.md. A format that can be a single file should hold it too.
    """


@hookspec(firstresult=True)
def qplug_read_format(path: Path) -> StoredModel | None:
    """For a format: open the file or folder that `qplug.load` or `--model` names, or return `None`.

    Read only headers here, since this may run several times. The core then calls each tensor's function once,
    and packs its codes before it reads the next. Raise `qplug.CheckpointError` for a damaged file or a scheme
    that the codes cannot express. A `ValueError` from a tensor's function is reported under its name.
    """


@hookspec(firstresult=True)
def qplug_describe_runtime() -> Runtime | None:
    """For a runtime: say which format it runs, and whether it is installed. Runs before any model loads."""


@hookspec(firstresult=True)
def qplug_inspect_model(path: Path) -> ModelFacts | None:
    """For a runtime: say what a file or folder of `--against` holds. Runs before anything is measured.

    The core refuses a model whose facts differ from the original's. It reads a folder's `config.json` and
    tokenizer itself. Raise `qplug.UsageError` for a damaged file, or a folder that holds several models.
    """


@hookspec(firstresult=True)
def qplug_open_model(path: Path, workload: Workload, device: torch.device, scratch: Path) -> Session | None:
    """For a runtime: load the model at `path`, so that the core can score and time it.

    Runs in the row's own worker, for the row's model and for the float one that it is timed beside. `path` is
    an export of qplug's, or someone else's file or folder. `workload` has the original in torch and its
    inputs, and must not be changed. `scratch` is an empty folder, which goes when the session is closed.
    Raise `qplug.QplugError` with the cause for a model that cannot be loaded: it costs that row alone.
    """


@hookspec(firstresult=True)
def qplug_make_bench_layer(
    case: Mapping[str, str | int | float], options: Any, device: torch.device, dtype: torch.dtype, seed: int
) -> nn.Module | None:
    """Make a compressed layer for `qplug bench matvec` directly, with no float layer to start from.

    `case` has `k`, `n` and `outliers` for a seeded random layer, or `path` (and perhaps `ptcsr_path`) for a
    stored one. Return a `QuantizedLinear`, whose decoded weights become the baseline's and which may have an
    attribute `outlier_share`, or `None` to get a float layer as usual.
    """


@hookspec
def qplug_prepare_model(ref: str, settings: Settings) -> None:
    """Import what building `ref` will need, and do nothing if it is not this plugin's.

    Runs in several workers at once, before any timing starts, so that slow imports overlap. Build no model
    here. An exception is ignored: `qplug_build_model` is the place to refuse a reference.
    """


@hookspec(firstresult=True)
def qplug_build_model(
    ref: str, device: torch.device, dtype: torch.dtype, seed: int, settings: Settings
) -> Workload | None:
    """Build the model that `--model` names, in evaluation mode, with inputs for it. Runs in each worker.

    The same arguments must give the same weights and inputs. Return `None` if `ref` is not this plugin's,
    and raise `qplug.UsageError` if it is but cannot be built. Plugins marked `tryfirst` are asked first,
    and those marked `trylast` last.

    A plugin that decodes a compressed file can offer the file's own tensors to a backend, as in
    `layer.qplug_stored = {"spqr": read}`. Its `qplug_load_layer` then gets `read()`, and nothing is rounded.
    """


@hookspec
def qplug_check_settings(workload: Workload, settings: Settings) -> None:
    """For a metric plugin: raise `qplug.UsageError` for a flag that it cannot serve on this workload.

    Runs before the baseline is measured, and ends the command as a wrong call. An error in `qplug_measure`
    would only leave a column empty, after the user has waited for every variant.
    """


@hookspec(firstresult=True)
def qplug_measure(
    subject: nn.Module,
    workload: Workload,
    reference: Any,
    baseline: nn.Module,
    variant: str,
    settings: Settings,
) -> Metric | Iterable[Metric | ChangedInput | Skip] | None:
    """Measure one model. Runs once for the baseline and once for each variant, without gradients.

    `subject` is the compressed model, and `reference` is the baseline's output for the workload's call.
    `baseline` is the uncompressed model: it is `subject` itself in the baseline's row, and it waits on the
    CPU where both do not fit on the GPU, except within `qplug.baseline_in_place`. `variant` is the row's
    name. Each `Metric` becomes a column; return `None` where none applies. Beside them, a `ChangedInput` is
    shown with the row, and a `Skip` becomes its warning. An exception costs only this plugin's metrics, and
    the row says so.
    """
