"""A configuration may say that a head is tied to its table when it no longer is, as after tuning the head."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from qplug.layers.label import label_of
from qplug.layers.table import ROWS


@contextmanager
def true_ties(model: Any) -> Iterator[None]:
    """For a while the configuration says so if the head has a weight of its own. Other runtimes go by it."""
    with ExitStack() as changes:
        if _has_own_head(model):
            changes.enter_context(attributes_set(model, all_tied_weights_keys={}))
            for config in (model.config, model.config.get_text_config()):
                changes.enter_context(attributes_set(config, tie_word_embeddings=False))
        yield


def _has_own_head(model: Any) -> bool:
    # In an encoder-decoder the setting also joins the two tables, and may scale the logits.
    if not hasattr(model, "all_tied_weights_keys") or model.config.is_encoder_decoder:
        return False
    configs = (model.config, model.config.get_text_config())
    head = model.get_output_embeddings()
    if head is None or not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return False
    table = model.get_input_embeddings()
    rows = getattr(table, ROWS, table)
    if label_of(head) or label_of(rows):
        return head is not rows
    return bool(head.weight.data_ptr() != rows.weight.data_ptr())


@contextmanager
def attributes_set(owner: object, **values: object) -> Iterator[None]:
    earlier = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(owner)[name]
        vars(owner).update(earlier)
