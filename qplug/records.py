"""The plain data that passes between the core and its plugins. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from qplug.json_format import Count, Number

if TYPE_CHECKING:
    import torch

StatisticName = Literal["amax", "hessian", "drift", "capped_rows"]
Task = Literal[
    "causal-lm",
    "classifier",
    "encoder",
    "encoder-decoder",
    "vision",
    "detector",
    "speech",
    "diffusion",
    "other",
]
AnswerKind = Literal["class", "score", "embedding", "text", "transcript", "boxes"]


@dataclass(frozen=True)
class Skip:
    """A hook's way to decline. Reports group equal reasons, so keep layer names out of them."""

    reason: str


@dataclass(frozen=True)
class Requirement:
    """A library that a backend needs: the module to look for, and the command that installs it."""

    module: str
    install: str


@dataclass(frozen=True)
class Backend:
    """What a backend says about itself.

    `options` is a dataclass whose fields all have defaults and are `bool`, `int`, `float`, `str` or a
    `Literal`, optionally `| None`. A field's `metadata["help"]` is shown by `qplug backends`, and a
    `ValueError` from `__post_init__` is shown as a wrong call.
    """

    summary: str = ""
    options: type[Any] | None = None
    statistics: tuple[StatisticName, ...] = ()
    requires: tuple[Requirement, ...] = ()


@dataclass(frozen=True)
class Context:
    """Where a variant is about to run. `calibrated` says whether there is data to gather statistics on."""

    device: torch.device
    dtype: torch.dtype
    calibrated: bool = False
    random_weights: bool = False


@dataclass(frozen=True)
class Plan:
    """A backend's options with their automatic values settled, and the statistics that those need.

    `notes` appear in the variant's row of the report.
    """

    options: Any
    statistics: tuple[StatisticName, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Statistics:
    """What calibration saw at one layer's input. Each field is `None` unless the backend asked for it.

    The tensors are FP32 on the layer's device, and may be shared between layers: never change them in place.
    From fewer than 256 different rows, the quietest features are raised in `amax` and the Hessian's diagonal.

    amax: [C], the largest magnitude in each input feature or channel.
    weight_amax: [C], the largest weight magnitude for each input feature or channel, over all layers that
        read this same tensor (such as Q, K and V). Comes with `amax`. A smoothing vector made from these
        two alone is therefore the same for all of those layers.
    mean: [C], the mean of each input feature or channel. Comes with `amax`.
    hessian: [K, K], twice the mean outer product of the input rows, undamped and possibly singular. For a
        convolution a row is one patch, ordered like `weight.flatten(1)`. Where the rows are few for its
        size, the entries off the diagonal are scaled down by the share of them that is chance.
    samples: how many different input rows were seen, masked ones aside. Counting stops past 65,536. It
        always comes.
    first: [K], the mean input at the first position of a sequence. Comes with `hessian`, for a linear layer
        whose input is [batch, positions, K].
    drift: [2, K, N], for each half of the rows, the outer products of the input and of what the output lacks
        to give the float model's, scaled like `hessian`, which it needs. It comes for linear layers in
        blocks that run once in a call, but not for a tied head or the first layer of an expert.

    If "capped_rows" is asked for beside "drift", the last layer of a block, unless it is an expert's, counts
    no input row as longer than twice the median of its batch.
    """

    amax: torch.Tensor | None = None
    hessian: torch.Tensor | None = None
    weight_amax: torch.Tensor | None = None
    mean: torch.Tensor | None = None
    samples: int | None = None
    first: torch.Tensor | None = None
    drift: torch.Tensor | None = None


@dataclass(frozen=True)
class Settings:
    """The user's flags that concern models, data and metrics. `None` leaves the choice to the plugin.

    height, width: in pixels. components: names of a pipeline's models, joined by commas.
    own_dtype: true under `--dtype auto`. A model that has a dtype of its own should then keep it.
    timed: false where the workload's call and its evaluation will not be run, so that they may be left out.
    tasks: lm-eval's names and files of questions, joined by commas. task_samples: the most questions of each.
    """

    # The fields that only some kinds of model have a use for.
    MODEL_FLAGS: ClassVar[tuple[str, ...]] = (
        *("data", "calibration", "samples", "calibration_samples", "column", "batch", "seq_len"),
        *("steps", "prompt", "height", "width", "frames", "components"),
    )

    batch: int | None = None
    seq_len: int | None = None
    seed: int = 0
    data: str | None = None
    samples: int | None = None
    calibration: str | None = None
    calibration_samples: int | None = None
    steps: int | None = None
    prompt: str | None = None
    trust_remote_code: bool = False
    out: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None
    components: str | None = None
    own_dtype: bool = False
    timed: bool = True
    column: str | None = None
    tasks: str | None = None
    task_samples: int | None = None


@dataclass(frozen=True)
class Calibration:
    """Batches to calibrate on (each a tensor, a tuple of arguments or a dict), and where they came from.

    random: true for inputs that were drawn at random, and may be nothing like the real ones. A backend that
        can do without data is then told that there is none.
    """

    batches: Sequence[Any]
    source: str
    warnings: tuple[str, ...] = ()
    random: bool = False


@dataclass(frozen=True)
class Examples:
    """Says what the rows of a workload's `evaluation` are, how a model answers them, and what is right.

    kind: what an answer is, which picks the metrics. A "class" is the scores [classes], a "score" one number
        [], and an "embedding" a vector [features] whose dot product with another is their similarity. A
        "text" or a "transcript" is a string. "boxes" are [count, 6], each with its corners x0, y0, x1 and y1
        in pixels, its confidence and its class.
    inputs: a text or a file's name for each row, in the order of the batches.
    answer: takes a model and a batch, and gives an answer for each row. Tensors are FP32 on the CPU.
    targets: each row's right class index, score or text, or `None` where that is unknown. Empty if none is.
    pairs: two rows whose embeddings are compared, and how alike they should be.
    relevant: for each row that is a query, the rows that it should find among all that are no queries.
    class_names: the name of each class, by its index.
    """

    kind: AnswerKind
    inputs: Sequence[str]
    answer: Callable[[torch.nn.Module, Any], Sequence[Any]]
    targets: Sequence[Any] = ()
    pairs: Sequence[tuple[int, int, float]] = ()
    relevant: Mapping[int, Collection[int]] = field(default_factory=dict)
    class_names: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    """A model and the call that is timed: `model(*args, **kwargs)`.

    task: picks the quality metrics. An output with no names is read as class scores under "classifier", and
        under "vision" if it is [rows, classes]. Under "encoder" it is read as embeddings.
    evaluation: batches for quality metrics, each a tensor, a tuple of arguments or a dict.
    labels: for each batch of `evaluation`, the right classes as int64 [rows], negative where unknown.
    calibration: makes the calibration data. It is called only if a backend asks for statistics, and before
        `model` is changed. Without it the core draws inputs like `args` and `kwargs` under another seed.
    companions: what is saved with the model and is not compressed, by role: "tokenizer", "processor", or
        "pipeline" (the diffusers pipeline whose denoiser is `model`, or some of whose models `model` holds
        as `qplug.Components`).
    details: facts for the report's `workload` object, such as the batch size. With "checkpoint_bytes", the
        answer compares sizes with that, as it must where `model` was cast from a checkpoint's dtype.
    unused_flags: the reason for each field of `Settings` that this model has no use for. Giving such a flag
        is a wrong call.
    measuring_flags: the fields that cannot change the compressed model. `qplug quantize` refuses them, and
        the answer's command leaves them out.
    examples: makes the task's own metrics judge `evaluation`, in place of `labels` and the raw outputs.
    scratch: a folder that the workers of one run share. The core sets it.
    """

    model: torch.nn.Module
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    task: Task = "other"
    random_weights: bool = False
    evaluation: Sequence[Any] = ()
    calibration: Callable[[], Calibration] | None = None
    companions: Mapping[str, Any] = field(default_factory=dict)
    details: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    labels: Sequence[torch.Tensor] = ()
    unused_flags: Mapping[str, str] = field(default_factory=dict)
    measuring_flags: tuple[str, ...] = ()
    examples: Examples | None = None
    scratch: str | None = None


@dataclass(frozen=True)
class Metric:
    """One measured figure.

    `low` and `high` bound a 95% interval, and `stderr` is a standard error. `simulated` marks a figure that
    did not come from the runtime that the row is named for. `count` is how many independent samples a figure
    of quality rests on.
    """

    name: str
    value: Number
    unit: str = ""
    low: Number | None = None
    high: Number | None = None
    stderr: Number | None = None
    samples: tuple[Number, ...] = ()
    simulated: bool = False
    count: Count | None = None


@dataclass(frozen=True)
class ChangedInput:
    """An input whose result differs from the baseline's, with both results and the right one in words."""

    input: str
    baseline: str
    result: str
    expected: str | None = None


@dataclass(frozen=True)
class Export:
    """What a whole-model backend wrote and measured.

    `absent` maps the name of each metric that could not be measured here to the reason.
    """

    path: str
    implementation: str
    metrics: tuple[Metric, ...] = ()
    quantized: int | None = None
    skipped: Mapping[str, int] = field(default_factory=dict)
    absent: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExportPlan:
    """What a run needs to know about an exporting variant before any model loads.

    reference: the options, as typed after the backend's name, of the variant that this one is compared
        with ("nbits=none"). The run adds that variant if the user left it out, and runs it first.
    needs_model: false if the variant measures a file as it is.
    """

    reference: str | None = None
    needs_model: bool = True
