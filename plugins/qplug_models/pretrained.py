"""Loads a transformers model, a diffusers model or a pipeline, whether float or saved by qplug."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
import warnings as python_warnings
from pathlib import Path
from typing import Any

import torch

import qplug
from qplug_models.denoiser import denoiser_workload
from qplug_models.flags import NoInputsError
from qplug_models.pipeline import denoiser_name, pipeline_workload
from qplug_models.resnet_backbone import lacks_timm, load_without_timm
from qplug_models.single_file import (
    load_single_file,
    named_configuration,
    read_weights,
    stored_dtype,
    with_fix,
)
from qplug_models.source import Companions, Loaded, Source, is_readable
from qplug_models.speech import speech_workload
from qplug_models.vision import vision_workload
from qplug_models.vision_language import vision_language_workload

_REASON_WIDTH = 400
_ONLY_IN_TRAINING = "masked_spec_embed"
_SPEECH_INPUTS = ("input_features", "input_values")
# Auto classes that a repository with its own code may offer, the most specific first.
_REMOTE_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForImageClassification",
)


def pretrained_workload(
    source: Source, device: torch.device, dtype: torch.dtype, seed: int, settings: qplug.Settings
) -> qplug.Workload:
    cast = None if settings.own_dtype else dtype
    model, companions, warnings = _load(source, device, cast, settings.trust_remote_code)
    try:
        if "pipeline" in companions:
            workload = pipeline_workload(companions["pipeline"].to(device), settings)
        elif source.kind in ("transformers", "read"):
            workload = _transformers_workload(model.to(device).eval(), companions, settings)
        else:
            workload = denoiser_workload(model.to(device), settings, seed)
    except NoInputsError as error:
        if settings.timed or settings.calibration:
            # The warnings say why a processor is missing, such as for want of a library.
            raise qplug.UsageError("; ".join([str(error), *warnings])) from error
        workload = qplug.Workload(model, warnings=(f"there is no calibration data, because {error}",))
    writes = hasattr(model, "generate") and model.config.is_encoder_decoder
    details = {**workload.details, **({"generates": True} if writes else {})}
    return dataclasses.replace(
        workload, companions=companions, details=details, warnings=warnings + workload.warnings
    )


def _transformers_workload(model: Any, companions: Companions, settings: qplug.Settings) -> qplug.Workload:
    if model.main_input_name in _SPEECH_INPUTS:
        return speech_workload(model, companions.get("processor"), settings)
    if _sees(model):
        return vision_workload(model, companions.get("processor"), settings)
    if model.main_input_name == "input_ids":
        if hasattr(model.config, "vision_config") and not model.config.is_encoder_decoder:
            return vision_language_workload(
                model, companions.get("tokenizer"), companions.get("processor"), settings
            )
        pooling = companions.get("sentence_transformer")
        return qplug.text_workload(model, companions.get("tokenizer"), settings, sentence_transformer=pooling)
    raise NoInputsError(
        f"qplug cannot make the input {model.main_input_name!r} of {type(model).__name__}; "
        "give the model with its inputs as file.py:function"
    )


def _sees(model: Any) -> bool:
    """True for dual encoders such as CLIP too. Not for a language model that can also see."""
    is_dual = hasattr(model.config, "vision_config") and not model.can_generate()
    return is_dual or model.main_input_name == "pixel_values"


def _load(source: Source, device: torch.device, dtype: torch.dtype | None, trusted: bool) -> Loaded:
    """Without a `dtype`, the model keeps the one that it was saved in."""
    try:
        if source.kind == "file":
            is_read = is_readable(source.ref)
            return _load_read(source, device, dtype, trusted) if is_read else load_single_file(source, dtype)
        # Only transformers runs a model's own code.
        if qplug.is_saved(source.ref) and not (
            source.config.get("auto_map") and source.model_class() is None
        ):
            return _load_saved(source.ref, device, dtype)
        if source.kind == "read" or _has_readable_codes(source):
            return _load_read(source, device, dtype, trusted)
        if source.kind == "transformers":
            return _load_transformers(source, dtype, trusted)
        return _load_diffusers(source, dtype, trusted)
    except (qplug.QplugError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not trusted:
            raise _untrusted(source) from error
        raise qplug.UsageError(f"cannot load {source.ref}: {' '.join(str(error).split())}") from error


def _untrusted(source: Source) -> qplug.UsageError:
    return qplug.UsageError(f"{source.ref} runs code of its own; read it, then add --trust-remote-code")


def _load_saved(folder: str, device: torch.device, dtype: torch.dtype | None) -> Loaded:
    model = qplug.load(folder, device=device)
    companions = dict(qplug.load_companions(folder, model))
    # Only if it differs, since a cast would also reach the buffers that a library keeps in FP32.
    if dtype not in (None, getattr(model, "dtype", None)):
        companions.get("pipeline", model).to(dtype=dtype)
    return model, companions, ()


def _has_readable_codes(source: Source) -> bool:
    """A method that no plugin reads is left to transformers, which would skip one that it does not know."""
    if source.kind != "transformers" or source.model_class() is None:
        return False
    parts = (source.config, source.config.get("text_config") or {})
    settings = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if (settings or Path(source.ref).is_dir()) and is_readable(source.ref):
        return True
    from transformers.quantizers import AutoHfQuantizer

    if settings and not AutoHfQuantizer.supports_quant_method(settings):
        method = settings.get("quant_method")
        raise qplug.UsageError(f"{source.ref} was quantized as {method!r}, which no installed plugin reads")
    return False


def _load_read(source: Source, device: torch.device, dtype: torch.dtype | None, trusted: bool) -> Loaded:
    config = named_configuration(source) if source.kind == "file" else None
    with python_warnings.catch_warnings(record=True) as caught:
        python_warnings.simplefilter("always", UserWarning)
        try:
            model = qplug.load(source.ref, device=device, dtype=dtype, config=config)
        except qplug.CheckpointError as error:
            raise qplug.UsageError(with_fix(source, str(error))) from error
    warnings = tuple(dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning))
    if source.kind == "transformers":
        companions, lacking = _load_companions(source.ref, model, trusted)
        return model, companions, warnings + lacking
    try:
        return model, qplug.load_companions(source.ref, model), warnings
    except qplug.CheckpointError as error:
        return model, {}, (*warnings, f"the inputs are random, because {error}")


def _load_diffusers(source: Source, dtype: torch.dtype | None, trusted: bool) -> Loaded:
    import diffusers
    from huggingface_hub.errors import HfHubHTTPError

    diffusers.logging.disable_progress_bar()
    # diffusers would load FP32, whatever the files hold.
    if dtype is None and (weights := source.first_weights()):
        dtype = stored_dtype(read_weights(weights))
    options = {"dtype": dtype, "trust_remote_code": trusted}
    if source.kind == "diffusers":
        return (source.model_class() or diffusers.AutoModel).from_pretrained(source.ref, **options), {}, ()
    load = functools.partial(diffusers.DiffusionPipeline.from_pretrained, source.ref, **options)
    warnings: tuple[str, ...] = ()
    try:
        pipeline = load()
    except HfHubHTTPError as error:
        # Each worker asks the hub again. For single models the libraries turn to the cache by themselves.
        try:
            pipeline = load(local_files_only=True)
        except OSError:
            raise error from None
        warnings = (f"the hub answered with an error, so the cached copy of {source.ref} was used",)
    return getattr(pipeline, denoiser_name(pipeline)), {"pipeline": pipeline}, warnings


def _load_transformers(source: Source, dtype: torch.dtype | None, trusted: bool) -> Loaded:
    import transformers

    transformers.logging.disable_progress_bar()
    own_code = source.config.get("auto_map", {})
    model_class = source.model_class()
    if model_class is None or (own_code and trusted):
        if own_code and not trusted:
            raise _untrusted(source)
        model_class = getattr(
            transformers, next((name for name in _REMOTE_CLASSES if name in own_code), "AutoModel")
        )
    folder = source.sentence_transformer_folder()
    # Such a configuration still names the head of the model that it was trained from, which it never uses.
    if folder and model_class.__name__.endswith("ForMaskedLM") and any(folder.glob("*_Pooling")):
        model_class = transformers.AutoModel
    options = {"dtype": dtype or "auto", "trust_remote_code": trusted, "output_loading_info": True}
    if lacks_timm(source):
        model, loading = load_without_timm(source, model_class, options)
    else:
        model, loading = model_class.from_pretrained(source.ref, **options)
    companions, warnings = _load_companions(source.ref, model, trusted)
    if folder:
        companions["sentence_transformer"] = folder
    # transformers leaves this one's memory as it finds it, so no two workers would build the same model.
    needless = {name for name in loading["missing_keys"] if name.endswith(_ONLY_IN_TRAINING)}
    for name in needless:
        torch.nn.init.zeros_(model.get_parameter(name))
    if missing := sorted(set(loading["missing_keys"]) - needless):
        warnings += (
            f"{source.ref} lacks {len(missing)} tensors, such as {missing[0]}; they are random here",
        )
    if not (source.model_class() or own_code) and (unused := sorted(loading["unexpected_keys"])):
        warnings += (
            f"{source.ref} names no class of transformers, and {type(model).__name__} leaves out "
            f'{len(unused)} of its tensors, such as {unused[0]}; set "architectures" in config.json',
        )
    return model, companions, warnings


def _load_companions(ref: str, model: Any, trusted: bool) -> tuple[Companions, tuple[str, ...]]:
    """The tokenizer and the processor, or a warning for each: a folder may well hold a model alone."""
    no_inputs = "the inputs are random"
    if model.main_input_name in _SPEECH_INPUTS:
        wanted = [("processor", ["AutoProcessor", "AutoFeatureExtractor"], no_inputs)]
    elif _sees(model):
        wanted = [("processor", ["AutoProcessor", "AutoImageProcessor"], no_inputs)]
    else:
        wanted = [("tokenizer", ["AutoTokenizer"], no_inputs)]
        if _takes_more_than_text(model.config):
            wanted.append(("processor", ["AutoProcessor"], "a qplug checkpoint will have no processor"))
    companions, warnings = {}, []
    for role, loaders, consequence in wanted:
        try:
            companions[role] = _load_companion(ref, role, loaders, trusted)
        except LookupError as reason:
            warnings.append(f"{consequence}, because {ref} has no usable {role}: {reason}")
    return companions, tuple(warnings)


def _takes_more_than_text(config: Any) -> bool:
    import transformers

    has_own = "AutoProcessor" in getattr(config, "auto_map", {})
    return has_own or hasattr(config, "vision_config") or type(config) in transformers.PROCESSOR_MAPPING


def _load_companion(ref: str, role: str, loaders: list[str], trusted: bool) -> Any:
    """What the first of these auto classes gives that fits the role. Raises `LookupError` with the reason."""
    import transformers

    reason = "its files are missing"
    for loader in loaders:
        try:
            companion = getattr(transformers, loader).from_pretrained(ref, trust_remote_code=trusted)
        # Each class fails in its own way on a missing file.
        except Exception as error:
            reason = textwrap.shorten(str(error), _REASON_WIDTH)
            continue
        # AutoProcessor gives the tokenizer where it knows no processor.
        is_tokenizer = isinstance(companion, transformers.PreTrainedTokenizerBase)
        if not (_is_blank(companion) or (is_tokenizer and role == "processor")):
            return companion
    raise LookupError(reason)


def _is_blank(companion: Any) -> bool:
    """Where a folder has no tokenizer files, transformers makes up a tokenizer of special tokens only."""
    return hasattr(companion, "get_vocab") and len(companion) <= len(companion.all_special_tokens) + 1
