"""Says, for each task of a text model, which columns it reads and what its rows ask of the model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from qplug.errors import UsageError
from qplug.inputs import answers, labels
from qplug.inputs.files import TextSource
from qplug.inputs.pooling import Pooling
from qplug.inputs.row_batches import RowBatcher
from qplug.inputs.rows import PAIRS, QUERY, TARGET, Columns, TextRow, read_rows
from qplug.inputs.text_files import Warn, normalized
from qplug.records import Examples, Settings

Evaluation = tuple[list[dict[str, Any]], Examples | None]

_CHARACTERS_A_TOKEN = 4
# The most rows, and about the most tokens, that are calibrated on by default.
_CALIBRATION_AMOUNT = (256, 8192)
_CORPUS_ROWS = 1000


def row_task(model: Any, tokenizer: Any, longest: int, settings: Settings, folder: Path | None) -> RowTask:
    """`longest` is the most tokens of a row, and `folder` has the files for sentence-transformers."""
    if type(model).__name__.endswith("ForSequenceClassification"):
        return _Classifying(model, tokenizer, longest)
    if model.can_generate():
        return _Generating(model, tokenizer, longest)
    if not type(model).__name__.endswith("Model") or model.config.is_encoder_decoder:
        return RowTask(model, tokenizer, longest)
    pooling = Pooling(folder, tokenizer)
    return _Embedding(model, tokenizer, settings.seq_len or min(longest, pooling.longest or longest), pooling)


class RowTask:
    """Serves a model whose head scores each token. Its outputs are large, and are compared as they are.

    amount: the most rows, and about the most tokens, that are measured on by default.
    """

    columns = Columns(PAIRS)
    amount = (64, 2048)

    def __init__(self, model: Any, tokenizer: Any, longest: int) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._batcher = RowBatcher(model, tokenizer, longest)

    def read(self, source: TextSource, count: int | None, *, calibration: bool = False) -> list[TextRow]:
        """Return the first `count` rows, or without a count as many as take a CPU some seconds."""
        flag = "--calibration-samples" if calibration else "--samples"
        rows = read_rows(source, self.columns)
        if count is None:
            taken = list(self._within(rows, *(_CALIBRATION_AMOUNT if calibration else self.amount)))
        elif len(taken := list(itertools.islice(rows, count))) < count:
            raise UsageError(f"{source.name} has {len(taken)} rows, but {count} are needed; lower {flag}")
        if calibration:
            return taken
        if count is None and (following := next(rows, None)):
            source.warn(f"only its first {len(taken)} rows were scored; {flag} sets how many")
            rows = itertools.chain([following], rows)
        return taken + self._further(taken, rows, source.warn)

    def evaluate(self, rows: Sequence[TextRow], warn: Warn) -> Evaluation:
        return self._batcher.batch(self._inputs(rows), warn).calls, None

    def calibrate(self, rows: Sequence[TextRow]) -> list[dict[str, Any]]:
        return self._batcher.batch(self._inputs(rows)).calls

    def _inputs(self, rows: Sequence[TextRow]) -> list[tuple[str, ...]]:
        """Return the text, or the pair of texts, of each row that the model is called on."""
        return [row.texts for row in rows]

    def _further(self, taken: Sequence[TextRow], rest: Iterator[TextRow], warn: Warn) -> list[TextRow]:
        """Return the rows after those that are scored which the task needs all the same."""
        return []

    def _within(self, rows: Iterator[TextRow], most: int, tokens: float) -> Iterator[TextRow]:
        for row in itertools.islice(rows, most):
            yield row
            tokens -= sum(min(len(text) / _CHARACTERS_A_TOKEN, self._batcher.longest) for text in row.texts)
            if tokens <= 0:
                return


class _Classifying(RowTask):
    """A classifier or a reranker. One whose single output is scored by numbers is a regressor."""

    columns = Columns((*PAIRS, QUERY, ("query", "passage"), ("sentence",)), ("label", "labels", "score"))
    amount = (1000, 32_768)

    def evaluate(self, rows: Sequence[TextRow], warn: Warn) -> Evaluation:
        config, inputs = self._model.config, self._inputs(rows)
        batched = self._batcher.batch(inputs, warn)
        names = batched.arranged([" | ".join(texts) for texts in inputs])
        targets: Sequence[Any]
        if rows[0].form == QUERY:
            if config.num_labels > 2:
                raise UsageError(
                    f"{rows[0].place}: this classifier ranks no passages; give 'text' and 'label'"
                )
            targets = [int(rank < row.positives) for row in rows for rank in range(len(row.texts) - 1)]
        elif config.num_labels == 1 and (
            rows[0].answer_column == "score" or config.problem_type == "regression"
        ):
            targets = _known(batched.arranged(labels.scores(rows)), warn)
            return batched.calls, Examples("score", names, answers.single_scores, targets)
        elif rows[0].answer_column == "score":
            warn("the column 'score' was left out, since a classifier is scored by 'label'")
            targets = [None] * len(rows)
        else:
            targets = labels.class_indices(rows, answers.class_names(config))
        return batched.calls, answers.class_examples(config, names, _known(batched.arranged(targets), warn))

    def _inputs(self, rows: Sequence[TextRow]) -> list[tuple[str, ...]]:
        if rows[0].form == QUERY:
            return [(row.texts[0], passage) for row in rows for passage in row.texts[1:]]
        return super()._inputs(rows)


class _Generating(RowTask):
    """An encoder-decoder, which writes a text for each row."""

    columns = Columns((("source",),), (TARGET,))
    amount = (128, 8192)

    def evaluate(self, rows: Sequence[TextRow], warn: Warn) -> Evaluation:
        for row in rows:
            if isinstance(row.answer, list | dict):
                raise UsageError(f"{row.place}: its 'target' is not text, but {row.answer!r:.40}")
        batched = self._batcher.batch(self._inputs(rows), warn)
        targets = [None if row.answer is None else normalized(str(row.answer)).strip() for row in rows]
        lengths = [len(self._tokenizer(text_target=target)["input_ids"]) for target in filter(None, targets)]
        longest = max(lengths or [call["input_ids"].shape[1] for call in batched.calls])
        most = max(answers.SHORT_ANSWER, 2 * longest)
        return batched.calls, Examples(
            "text",
            batched.arranged([row.texts[0] for row in rows]),
            functools.partial(answers.generate_texts, self._tokenizer, most=most),
            _known(batched.arranged(targets), warn),
        )

    def calibrate(self, rows: Sequence[TextRow]) -> list[dict[str, Any]]:
        return [answers.with_generated_tokens(self._model, call) for call in super().calibrate(rows)]


class _Embedding(RowTask):
    """An embedding model. Each different text is embedded once, however many rows have it."""

    columns = Columns((*PAIRS, QUERY, ("sentence",)), ("score",))
    amount = (1000, 32_768)

    def __init__(self, model: Any, tokenizer: Any, longest: int, pooling: Pooling) -> None:
        super().__init__(model, tokenizer, longest)
        self._pooling = pooling

    def evaluate(self, rows: Sequence[TextRow], warn: Warn) -> Evaluation:
        first = rows[0]
        if first.form in PAIRS and first.answer_column is None:
            raise UsageError(
                f"{first.place}: a pair needs the column 'score'; add it, or pick one text with --column"
            )
        batched = self._batcher.batch(self._inputs(rows), warn)
        texts = batched.arranged(self._different(rows))
        index_of = {text: index for index, text in enumerate(texts)}
        indices = [[index_of[text] for text in _with_roles(row)] for row in rows]
        pairs, relevant = [], dict[int, set[int]]()
        if first.form in PAIRS:
            scored = zip(indices, _known(labels.scores(rows), warn), strict=False)
            pairs = [(one, other, score) for (one, other), score in scored if score is not None]
        for row, (query, *passages) in zip(rows, indices, strict=True):
            if row.form == QUERY and not row.is_corpus_only:
                relevant.setdefault(query, set()).update(passages[: row.positives])
        names = [text for text, _ in texts]
        return batched.calls, Examples(
            "embedding", names, self._pooling.embed, pairs=pairs, relevant=relevant
        )

    def _inputs(self, rows: Sequence[TextRow]) -> list[tuple[str, ...]]:
        return [(self._pooling.prompted(*text),) for text in self._different(rows)]

    def _different(self, rows: Sequence[TextRow]) -> list[tuple[str, str]]:
        return list(dict.fromkeys(text for row in rows for text in _with_roles(row)))

    def _further(self, taken: Sequence[TextRow], rest: Iterator[TextRow], warn: Warn) -> list[TextRow]:
        if taken[0].form != QUERY:
            return []
        further = list(itertools.islice(rest, max(_CORPUS_ROWS - len(taken), 0)))
        if next(rest, None):
            warn(f"the corpus is the passages of its first {len(taken) + len(further)} rows")
        return [replace(row, is_corpus_only=True) for row in further]


def _with_roles(row: TextRow) -> list[tuple[str, str]]:
    """Return each of the row's texts with its role, which picks its prompt."""
    if row.form != QUERY:
        return [(text, "") for text in row.texts]
    query, *passages = row.texts
    return [*([] if row.is_corpus_only else [(query, "query")]), *((text, "passage") for text in passages)]


def _known(targets: Sequence[Any], warn: Warn) -> Sequence[Any]:
    """Return the targets, or none if all are unknown."""
    unknown = sum(target is None for target in targets)
    if 0 < unknown < len(targets):
        warn(f"{unknown} of its rows have no right answer, and are compared only with the baseline")
    return targets if unknown < len(targets) else ()
