import json
import random
import string

import pytest
import torch
from pretrained_folders import build, character_tokenizer, saved, tiny_transformer

import qplug

pytestmark = pytest.mark.extended

TASK = """
task: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: PATH}, cache_dir: CACHE}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: "{{choices}}"
doc_to_target: "{{answer}}"
metric_list: [{metric: acc}]
"""


def write_quiz(path, count):
    draw = random.Random(count)

    def word():
        return "".join(draw.choices(string.ascii_lowercase, k=4))

    records = (
        {"question": word(), "choices": [word(), word()], "answer": draw.randrange(2)} for _ in range(count)
    )
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def folder(tmp_path):
    return saved(tmp_path / "model", tiny_transformer("llama"), character_tokenizer())


@pytest.fixture
def manager(tmp_path, monkeypatch):
    """lm-eval with one named task, whose data needs no download."""
    from lm_eval.tasks import TaskManager

    quiz = write_quiz(tmp_path / "quiz.jsonl", 40)
    (tmp_path / "tasks").mkdir()
    task = TASK.replace("PATH", str(quiz)).replace("CACHE", str(tmp_path / "cache"))
    (tmp_path / "tasks" / "quiz.yaml").write_text(task)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    manager = TaskManager(include_path=str(tmp_path / "tasks"), include_defaults=False)
    monkeypatch.setattr("qplug_metrics.tasks._manager", lambda with_own_tasks: manager)
    return manager


def test_the_accuracy_is_what_lm_eval_gives_by_itself(tmp_path, folder, manager):
    import lm_eval

    def by_itself(path):
        arguments = {"pretrained": str(path)}
        results = lm_eval.simple_evaluate("hf", arguments, ["quiz"], device="cpu", task_manager=manager)
        return results["results"]["quiz"]["acc,none"]

    workload, variant = build(folder), "int4:method=nearest:embeddings=true"
    tasks = f"quiz,{tmp_path / 'quiz.jsonl'},{write_quiz(tmp_path / 'more.jsonl', 10)}"
    baseline, row = qplug.compare(workload, [variant], repeats=1, tasks=tasks).results
    qplug.quantize(workload.model, variant)
    qplug.save(workload.model, tmp_path / "small", companions=workload.companions)
    before, after = by_itself(folder), by_itself(tmp_path / "small")

    assert before != after
    for task in ("quiz", "quiz.jsonl"):
        assert baseline.metrics[f"accuracy:{task}"].value == pytest.approx(before)
        assert row.metrics[f"accuracy:{task}"].value == pytest.approx(after)
        assert row.metrics[f"accuracy_change:{task}"].value == pytest.approx(after - before)
    together = (80 * before + 10 * baseline.metrics["accuracy:more.jsonl"].value) / 90
    assert baseline.metrics["accuracy"].value == pytest.approx(together)


@pytest.mark.gpu
@pytest.mark.parametrize("takes_turns", [False, True])
def test_a_gpu_gives_the_accuracies_of_a_cpu(tmp_path, folder, monkeypatch, takes_turns):
    pytest.importorskip("lm_eval")
    if takes_turns:
        monkeypatch.setattr("qplug.run.placement._SPARE_SHARE", 1.0)
    tasks = str(write_quiz(tmp_path / "quiz.jsonl", 40))

    def scores(device):
        variant = "int4:method=nearest:embeddings=true:kernel=reference"
        baseline, row = qplug.compare(build(folder, device=device), variant, repeats=1, tasks=tasks).results
        return baseline.metrics["accuracy"], row.metrics["accuracy"], row.metrics["accuracy_change"]

    assert scores("cuda") == scores("cpu")


def test_wrong_tasks_are_wrong_calls(folder, manager):
    with pytest.raises(qplug.UsageError, match=r"no task 'quizz'.*did you mean 'quiz'"):
        qplug.compare(build(folder), "float", tasks="quizz")
    with pytest.raises(qplug.UsageError, match="needs a causal language model"):
        qplug.compare(torch.nn.Linear(4, 4), torch.ones(1, 4), "float", tasks="quiz")
