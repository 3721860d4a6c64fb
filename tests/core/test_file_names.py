from qplug.file_names import first_part, parts_of


def test_the_parts_of_a_file_are_found_from_any_of_them(tmp_path):
    parts = [tmp_path / f"model[q4]-0000{number}-of-00002.gguf" for number in (1, 2)]
    others = [tmp_path / name for name in ("modelq-00001-of-00002.gguf", "model[q4].gguf")]
    for file in (*parts, *others):
        file.touch()
    assert parts_of(parts[1]) == parts and first_part(parts[1].name) == parts[0].name
    assert parts_of(others[1]) == others[1:] and first_part(others[1].name) == others[1].name
