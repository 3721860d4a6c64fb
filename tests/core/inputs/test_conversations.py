import csv
import json
import random
import string

import pytest
from pretrained_folders import character_tokenizer, spelled, tiny_transformer

import qplug
from qplug.inputs.files import TextSource

TEMPLATE = "{% for turn in messages %}<s>{{ turn.role }}:{{ turn.content }}</s>{% endfor %}"
ASK, REPLY = {"role": "user", "content": "why"}, {"role": "assistant", "content": "because"}
CHAT = "<s>user:why</s><s>assistant:because</s>"


def tokenizer_with(template):
    tokenizer = character_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def write(path, *records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def read(path, template=TEMPLATE, column=None):
    source = TextSource(path, column)
    (text,) = source.beginnings(10**6, 10**6, tokenizer_with(template))
    return text, [warning.removeprefix(f"{path}: ") for warning in source.warnings]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, REPLY], "id": 3},
        {"prompt": "why", "messages": [ASK, REPLY]},
        {"messages": [ASK | {"content": [{"type": "text", "text": "why"}]}, REPLY]},
        {"conversations": [{"from": "human", "value": "why"}, {"from": "gpt", "value": "because"}]},
        {"instruction": "why", "input": "", "output": "because"},
        {"prompt": "why", "completion": "because"},
        {"prompt": [ASK], "completion": [REPLY]},
        {"Question": "why", "Answer": "because"},
        [ASK, REPLY],
        {"id": 3, "dialogue": [ASK, REPLY]},
        {"messages": [ASK | {"content": [{"type": "text", "value": "why"}]}, REPLY]},
        {"messages": [ASK | {"content": [{"type": "input_text", "text": "why"}]}, REPLY]},
        {"contents": [{"role": "user", "parts": [{"text": "why"}]}, {"role": "model", "parts": ["because"]}]},
    ],
)
def test_each_form_goes_through_the_template_whole(tmp_path, record):
    path = write(tmp_path / "a.jsonl", record, {"messages": []}, {}, record)
    assert read(path) == (CHAT * 2, [])
    assert read(write(tmp_path / "a.json", [record, record])) == (CHAT * 2, [])
    source = TextSource(path)
    assert source.prompts(9) == ["why"] * 2
    assert "its other turns were left out" in source.warnings[0]


def test_a_system_prompt_and_an_input_are_kept(tmp_path):
    record = {"system": "be kind", "instruction": "add", "input": "1 and 2", "output": 3}
    text = "<s>system:be kind</s><s>user:add\n\n1 and 2</s><s>assistant:3</s>"
    assert read(write(tmp_path / "a.jsonl", record)) == (text, [])
    assert read(tmp_path / "a.jsonl", column="instruction,input,output") == (text, [])


def test_chats_in_tables(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps([ASK, REPLY])], [2, ""]])
    assert read(tmp_path / "a.csv") == (CHAT, [])
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"messages": [ASK, REPLY | {"name": "Al"}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    template = "{% for turn in messages %}{{ turn.name if 'name' in turn }}:{{ turn.content }} {% endfor %}"
    assert read(tmp_path / "a.parquet", template) == (":why Al:because", [])


@pytest.mark.parametrize("spell", [json.dumps, str])
@pytest.mark.parametrize(("name", "column"), [("text", None), ("talk", None), ("talk", "talk")])
def test_a_chat_may_be_in_any_column_as_json_or_as_pandas_writes_it(tmp_path, spell, name, column):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", name], [1, ""], [2, spell([ASK, REPLY])]])
    assert read(tmp_path / "a.csv", column=column) == (CHAT, [])


@pytest.mark.parametrize("text", ['[{"a": 1}]', "[{ no list", "[]"])
def test_other_json_in_a_text_stays_text(tmp_path, text):
    assert read(write(tmp_path / "a.jsonl", {"text": text})) == (text, [])


def test_of_two_columns_of_chats_neither_is_guessed(tmp_path):
    with pytest.raises(qplug.UsageError, match="pick from 'chosen', 'rejected'"):
        read(write(tmp_path / "a.jsonl", {"chosen": [ASK, REPLY], "rejected": [ASK]}))


CALL, TOOL = {"name": "tides", "arguments": {"port": "Bergen"}}, {"name": "tides", "parameters": {"a": "b"}}
TEXT_CALL = CALL | {"arguments": json.dumps(CALL["arguments"])}


@pytest.mark.parametrize(
    "calling",
    [
        {"tool_calls": [{"type": "function", "function": TEXT_CALL}]},
        {"tool_calls": json.dumps([CALL]), "content": None},
        {"function_call": TEXT_CALL},
        {"content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
        {"content": [{"type": "tool_use", "id": "1", "name": "tides", "input": CALL["arguments"]}]},
    ],
)
@pytest.mark.parametrize("arguments", ["call.function.arguments | tojson", "'' + call.function.arguments"])
def test_each_form_of_a_call_reaches_each_kind_of_template(tmp_path, calling, arguments):
    path = write(tmp_path / "a.jsonl", [ASK, {"role": "assistant"} | calling])
    calls = "{% for call in messages[1].tool_calls %}{{ call.function.name }}{{ X }}{% endfor %}"
    assert read(path, "why " + calls.replace("X", arguments)) == ('why tides{"port": "Bergen"}', [])


@pytest.mark.parametrize(
    "tools",
    [
        [TOOL],
        json.dumps([TOOL]),
        [json.dumps(TOOL)],
        [{"type": "function"} | TOOL],
        [{"name": "tides", "input_schema": TOOL["parameters"]}],
        [{"type": "function", "function": TOOL | {"parameters": json.dumps(TOOL["parameters"])}}],
    ],
)
def test_each_form_of_a_tool_reaches_the_template_wrapped(tmp_path, tools):
    text, _ = read(write(tmp_path / "a.jsonl", {"messages": [ASK], "tools": tools}), "{{ tools | tojson }}")
    assert json.loads(text) == [{"type": "function", "function": TOOL}]


def test_parquet_adds_no_arguments_of_other_calls(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [CALL, CALL | {"arguments": {"day": 1}}]
    rows = [{"messages": [{"role": "assistant", "content": None, "tool_calls": calls}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    template = "{{ messages[0].tool_calls | map(attribute='function') | list | tojson }}"
    assert json.loads(read(tmp_path / "a.parquet", template)[0]) == calls


def test_reasoning_and_results_that_are_parts_get_their_own_places(tmp_path):
    thought = REPLY | {"content": [{"type": "reasoning", "value": "hm"}, {"type": "text", "value": "so"}]}
    result = ASK | {"content": [{"type": "tool_result", "tool_use_id": "1", "content": "noon"}]}
    path = write(tmp_path / "a.jsonl", [ASK, thought, result, {"role": "tool", "content": {"value": 3}}])
    template = "{% for m in messages %}{{ m.role }}({{ m.reasoning_content }}){{ m.content }} {% endfor %}"
    assert read(path, template) == ('user()why assistant(hm)so tool()noon tool(){"value": 3}', [])


def test_without_a_template_only_what_was_said_is_joined(tmp_path):
    text, warnings = read(write(tmp_path / "a.jsonl", [ASK | {"status": "checked"}, REPLY]), None)
    assert text == "why\n\nbecause" and warnings[1] == "the 'status' of turns was left out"


def test_tools_and_their_calls_reach_the_template(tmp_path):
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "look"}}],
    }
    path = write(tmp_path / "a.jsonl", {"messages": [ASK, call], "tools": [{"name": "search"}]})
    template = "{{ tools[0].name }} {{ messages[0].content }} {{ messages[1].tool_calls[0].function.name }}"
    assert read(path, template) == ("search why look", [])
    assert read(path)[1] == [
        "the chat template leaves out some tool_calls of assistant turns",
        "the chat template leaves out the tools",
    ]


@pytest.mark.parametrize(
    ("record", "template", "text", "warning"),
    [
        ({"messages": [ASK, REPLY], "notes": ["more"]}, TEMPLATE, CHAT, "'notes' was left out"),
        ({"prompt": "why", "chosen": "because"}, TEMPLATE, "why", "'chosen' was left out"),
        ({"text": "why so", "question": "why", "answer": "no"}, TEMPLATE, "why so", "'answer' was left out"),
        ({"text": "why", "conversation": ["because"]}, TEMPLATE, "why", "'conversation' was left out"),
        ([ASK, REPLY], None, "why\n\nbecause", "no chat template"),
        ([ASK, REPLY], "{{ messages[0].content }}", "why", "some content of assistant turns"),
        (
            [ASK | {"content": [{"type": "image_url", "value": "a.png"}, "why"]}, REPLY],
            TEMPLATE,
            CHAT,
            "such as images",
        ),
    ],
)
def test_no_text_is_dropped_in_silence(tmp_path, record, template, text, warning):
    got, (said,) = read(write(tmp_path / "a.jsonl", record, record), template)
    assert got.startswith(text)
    assert warning in said


def test_a_template_that_takes_only_parts(tmp_path):
    template = (
        "{% for turn in messages %}{% for part in turn.content %}{{ part.text }}{% endfor %}.{% endfor %}"
    )
    assert read(write(tmp_path / "a.jsonl", [ASK, REPLY]), template) == ("why.because.", [])


def test_a_column_picks_a_chat_or_its_text(tmp_path):
    path = write(tmp_path / "a.jsonl", {"prompt": "why", "chosen": [REPLY], "messages": [REPLY, ASK]})
    assert read(path, column="prompt,chosen") == (CHAT, [])
    assert read(path, column="prompt") == ("why", [])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"speaker": "a", "words": "b"}], "line 2: each turn must have"),
        (str([ASK])[:-1], "line 2: .* not valid JSON"),
        ([REPLY], "line 2: the model's chat template refuses .*users first"),
    ],
)
def test_refusals_name_the_line(tmp_path, messages, message):
    template = "{{ raise_exception('users first') if messages[0].role != 'user' }}" + TEMPLATE
    with pytest.raises(qplug.UsageError, match=message):
        read(write(tmp_path / "a.jsonl", [ASK], {"messages": messages}), template)


def test_a_shared_system_prompt_is_no_overlap_but_a_shared_chat_is(tmp_path):
    def letters(seed):
        return "".join(random.Random(seed).choices(string.ascii_letters, k=100))

    def workload(*seeds):
        files = {}
        for flag, own in {"data": (1, 2), "calibration": seeds}.items():
            chats = (
                {"system": letters(0), "prompt": letters(seed), "completion": "ok", "by": "Al"}
                for seed in own
            )
            files[flag] = str(write(tmp_path / f"{flag}.jsonl", *chats))
        settings = qplug.Settings(**files, seq_len=64)
        return qplug.text_workload(tiny_transformer("llama"), tokenizer_with(TEMPLATE), settings)

    apart = workload(3, 4)
    assert spelled(apart.kwargs["input_ids"][:, :8]) == "<s>system:"
    assert "data.jsonl: the column 'by' was left out" in apart.warnings[0]
    assert "calibration.jsonl: the column 'by' was left out" in apart.calibration().warnings[0]
    with pytest.raises(qplug.UsageError, match="repeats the data"):
        workload(2, 3)
