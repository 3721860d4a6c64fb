import json

from command_line import rows, values
from pretrained_folders import character_tokenizer, tiny_transformer


def test_a_column_is_asked_for_then_read_and_recorded(project):
    tiny_transformer("llama").save_pretrained(project.folder / "llama")
    character_tokenizer().save_pretrained(project.folder / "llama")
    project.write("a.csv", "title;review\nGood;It works, and it is quiet\n")
    project.write("a.jsonl", '{"text": "It works, and it is quiet", "by": "Al"}')
    line = "run --model llama --backends dense:smooth=false --seq-len 8 --repeats 1 --format json --data"

    refused = project.call(f"{line} a.csv")
    assert refused.returncode == 2
    assert "pick from 'title', 'review' with --column" in refused.stderr

    table, records = (project.call(f"{line} {data}").stdout for data in ("a.csv --column review", "a.jsonl"))
    assert json.loads(table)["workload"]["column"] == "review"
    assert values(rows(table)["baseline"])["perplexity"] == values(rows(records)["baseline"])["perplexity"]
    assert "the column 'by' was left out" in records
