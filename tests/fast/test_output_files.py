from sdtriton.client.files.output_files import write_new


def test_a_name_that_is_taken_gains_the_first_free_number(tmp_path):
    saved = [write_new(tmp_path / "a.png", bytes([number])) for number in range(4)]
    assert [path.name for path in saved] == ["a.png", "a-2.png", "a-3.png", "a-4.png"]
    assert [path.read_bytes()[0] for path in saved] == [0, 1, 2, 3]
