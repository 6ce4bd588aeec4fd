import pytest

from sdtriton.client import InvalidRequestError
from sdtriton.ops.prompt_files import read_prompts


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, text, encoding="utf-8", warn=pytest.fail):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [entry.values for entry in read_prompts(tmp_path / name, warn)]

    return write_and_read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_a_line(read, encoding, newline):
    prompts = ['"open", says a café sign', "red, green; blue", "prompt"]
    assert read("a.txt", (newline * 2).join(prompts), encoding) == [{"prompt": prompt} for prompt in prompts]


def test_a_code_fence_is_no_prompt(read):
    assert read("a.csv", "```csv\nprompt,seed\na,1\n```\n") == [{"prompt": "a", "seed": 1}]


def test_windows_1252_is_read_with_a_warning(read):
    warnings = []
    assert read("a.txt", "café €", "cp1252", warnings.append) == [{"prompt": "café €"}]
    assert "Windows-1252" in warnings[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,guidance_scale,seed\n"a ""big"", red\ncircle",7.5,3088633670041979\nb,,\n'),
        ("a.csv", 'sep=;\r\nPrompt;Guidance Scale;Seed;\r\n"a ""big"", red\ncircle";7,5;3088633670041979;\r\n;;\r\nb'),
        ("a.csv", 'My list,,\n,,\n seed , PROMPT ,guidance\n3088633670041979,"a ""big"", red\ncircle","7,5"\n,b,\n'),
        ("a.txt", 'prompt\tguidance_scale\tseed\r\n"a ""big"", red\ncircle"\t7.5\t3088633670041979\r\nb\t\t\r\n'),
    ],
)
def test_tables_as_spreadsheets_save_them(read, name, text):
    first = {"prompt": 'a "big", red\ncircle', "guidance_scale": 7.5, "seed": 3088633670041979}
    assert read(name, text) == [first, {"prompt": "b"}]


def test_photos_are_found_beside_the_table(read, tmp_path):
    expected = {"prompt": "a", "init_image": tmp_path / "in/b.jpg", "width": 30, "height": 20}
    assert read("a.csv", "prompt,image,size\na,in/b.jpg,30x20") == [expected]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no prompts"),
        ("prompt,seed\n", "no prompts"),
        ("a circle,1\n", "no column named prompt"),
        ("prompt,seed\na,3.08863E+15\n", "line 2: seed must be a whole number"),
        ("prompt,strength\na,high\n", "line 2: strength must be a number"),
        ("prompt,seed\nred, round,1\n", "line 2: more cells"),
        ('prompt,seed\n"a,1\nb,2\n', "line 2: a quote is out of place"),
        ("prompt,Prompt\na,b\n", "two columns"),
        ("PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(read, text, words):
    with pytest.raises(InvalidRequestError, match=words):
        read("a.csv", text)


def test_parti_prompts(test_data):
    path, warnings = test_data / "prompts/PartiPrompts.tsv", []
    expected = [line.split("\t")[0].strip() for line in path.read_text("utf-8").splitlines()[1:]]
    assert len(expected) == 1632
    assert [entry.values["prompt"] for entry in read_prompts(path, warnings.append)] == expected
    assert "Category, Challenge, Note" in warnings[0]
