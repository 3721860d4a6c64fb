import json

import pytest

import qplug

GOOD = {"question": "Which?", "choices": ["B", "two", "3"], "answer": 1}


def read(tmp_path, *records, **settings):
    path = tmp_path / "quiz.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return qplug.read_tasks(qplug.Settings(tasks=f"piqa, {path}", **settings))[str(path)]


@pytest.mark.parametrize(
    ("answer", "index"),
    [(1, 1), (2.0, 2), ("two", 1), ("C", 2), ("3", 2), ("1", 1), (" 1.0", 1), ("(c)", 2), (" two ", 1)],
)
def test_an_answer_is_an_index_a_text_or_a_letter(tmp_path, answer, index):
    assert read(tmp_path, GOOD | {"answer": answer})[0].answer == index


@pytest.mark.parametrize(
    ("record", "fault"),
    [
        (GOOD | {"answer": 3}, "from 0 to 2"),
        (GOOD | {"answer": -1}, "from 0 to 2"),
        (GOOD | {"answer": "B"}, "means 'B' as a text, and 'two' as a letter; .* without quotes"),
        (GOOD | {"choices": ["1", "2"], "answer": "1"}, "means '1' as a text, and '2' as an index"),
        (GOOD | {"answer": None}, '"answer" is missing'),
        (GOOD | {"answer": True}, "none of the choices"),
        (GOOD | {"choices": ["only"]}, "two or more texts"),
        (GOOD | {"choices": [1, 2]}, "each in quotes"),
        ({"text": "Which?"}, "write a question as"),
        ("Which?", "write a question as"),
    ],
)
def test_a_fault_names_its_line(tmp_path, record, fault):
    with pytest.raises(qplug.UsageError, match=f"line 2: .*{fault}"):
        read(tmp_path, GOOD, record)


@pytest.mark.parametrize(("plain", "index"), [("two", 0), ("C", 1)])
def test_the_other_answers_of_a_file_settle_one_that_has_two_meanings(tmp_path, plain, index):
    assert read(tmp_path, GOOD | {"answer": "B"}, GOOD | {"answer": plain})[0].answer == index


def test_questions_are_normalized_as_other_text_is(tmp_path):
    record = {"Question": "Cafe\u0301 \ud83d?", "Choices": ["the\u0301", "no"], "Answer": "th\xe9"}
    (question,) = read(tmp_path, record)
    assert (question.question, question.choices, question.answer) == ("Caf\xe9 ?", ("th\xe9", "no"), 0)


def test_only_the_questions_asked_for_are_read(tmp_path):
    assert len(read(tmp_path, GOOD, GOOD, "a fault", task_samples=2)) == 2
    with pytest.raises(qplug.UsageError, match="holds no questions"):
        read(tmp_path)
