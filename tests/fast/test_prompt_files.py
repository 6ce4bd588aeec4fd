import pytest

from sdtriton.client import InvalidRequestError
from sdtriton.client.files.prompts import read_prompts
from sdtriton.client.files.prompts.text import parse_encoding


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, text, encoding="utf-8", warn=pytest.fail, named=None):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [entry.values for entry in read_prompts(tmp_path / name, warn, named and parse_encoding(named))]

    return write_and_read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_a_line(read, encoding, newline):
    prompts = ['"open", says a café sign', "red, green; blue", "prompt"]
    assert read("a.txt", (newline * 2).join(prompts), encoding) == [{"prompt": prompt} for prompt in prompts]


def test_a_code_fence_is_no_prompt(read):
    assert read("a.csv", "```csv\nprompt,seed\na,1\n```\n") == [{"prompt": "a", "seed": 1}]


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [("café €", "cp1252"), ("красный круг", "cp1251"), ("红色的圆", "gbk"), ("赤い丸", "cp932"), ("a b", "utf-16le")],
)
def test_an_encoding_is_named_and_never_guessed(read, prompt, encoding):
    with pytest.raises(InvalidRequestError, match="--encoding"):
        read("a.txt", prompt, encoding)
    assert read("a.txt", prompt, encoding, named=encoding) == [{"prompt": prompt}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16le", "utf-16be"])
def test_a_byte_order_mark_outranks_the_flag(read, encoding):
    assert read("a.txt", "\ufeffé\n\ufeff圆", encoding, named="cp1251") == [{"prompt": "é"}, {"prompt": "圆"}]


@pytest.mark.parametrize("name", ["klingon", "hex", ""])
def test_a_name_that_is_no_encoding(name):
    with pytest.raises(ValueError, match="such as cp1252"):
        parse_encoding(name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "a", "seed": 9007199254740993, "cfg_scale": 7.5}\r\n\r\n{"text": "b", "seed": null}'),
        ("a.txt", '{"Prompt": "a", "seed": "9007199254740993", "guidance_scale": 75e-1}\n"b"\n'),
        ("a.json", '[\n  {\n    "caption": "a",\n    "seed": 9007199254740993, "guidance": 7.5\n  },\n  "b"\n]\n'),
    ],
)
def test_json(read, name, text):
    assert read(name, text) == [{"prompt": "a", "seed": 9007199254740993, "guidance_scale": 7.5}, {"prompt": "b"}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"prompt": "b", "sede": 5}', "'sede' is not an input; write seed"),
        ('{"title": "b"}', "nothing is named prompt"),
        ('{"prompt": "b", "prompt": "c"}', "there are two columns for prompt"),
        ('{"caption": ["b", "c"]}', "caption must be one text"),
        ('{"prompt": "b", "seed": true}', "seed must be one text or number"),
        ('{"prompt": "b", "seed": 1.5}', "seed must be a whole number"),
        ('{"prompt": "b', "this is not JSON"),
        ("a circle", "this is not JSON"),
        ("5", "write an object"),
        pytest.param("[" * 100_000, "this is nested too deeply", id="nested"),
    ],
)
def test_json_that_could_be_misread_is_refused_by_line(read, text, words):
    with pytest.raises(InvalidRequestError, match=f"line 3: {words}"):
        read("a.jsonl", '{"prompt": "a"}\n\n' + text)


@pytest.mark.parametrize(
    ("name", "text", "ignored"),
    [
        ("a.tsv", "id\tcaption\theight\n1\ta, b\t64\n", "id"),
        ("a.txt", "id\tcaption\theight\n1\ta, b\t64\n", "id"),
        ("a.txt", 'url,Text,height\n1.png,"a, b",64\n', "url"),
        ("a.csv", 'Prompts\n\ntext,prompt,height\nc,"a, b",64\n', "text"),
        ("a.csv", 'prompt,height,eight,task,speed\n"a, b",64,1,2,3\n', "eight, task, speed"),
        ("a.jsonl", '{"text": "a, b", "height": 64, "tags": [{}]}', "tags"),
    ],
)
def test_a_data_sets_columns(read, name, text, ignored):
    warnings = []
    assert read(name, text, warn=warnings.append) == [{"prompt": "a, b", "height": 64}]
    assert [warning.partition("ignored: ")[2] for warning in warnings] == [ignored]


@pytest.mark.parametrize("prompt", ["a poster, text, watermark", "text", "{red|blue} car", "[a:b:0.5]", '"a": b'])
def test_a_first_prompt_that_is_no_header_and_no_json(read, prompt):
    assert read("a.txt", f"{prompt}\nb") == [{"prompt": prompt}, {"prompt": "b"}]


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
@pytest.mark.parametrize(
    ("header", "meant"),
    [
        ("prompt,sede", "seed"),
        ("prompt,Step", "steps"),
        ("prompt,widthh", "width"),
        ("prompt,strenght", "strength"),
        ("prompt,negative promt", "negative_prompt"),
        ("prompt,imoge", "init_image"),
        ("promt,seed", "prompt"),
    ],
)
def test_a_typo_in_an_inputs_name(read, name, header, meant):
    with pytest.raises(InvalidRequestError, match=f"line 1: .* is not an input; write {meant},"):
        read(name, f"{header}\na,1\n")


def test_markup_is_not_read_as_prompts(read):
    with pytest.raises(InvalidRequestError, match="save it as plain text"):
        read("a.rtf", r"{\rtf1\ansi a circle}")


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
    assert read("a.csv", "prompt,image,size\n,in/b.jpg,30x20") == [{**expected, "prompt": ""}]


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
        ("prompt,seed\na,1\n,2\n", "line 3: the prompt is empty"),
        ("caption,text\na,b\n", "two columns for prompt"),
        ("a poster, text, watermark\n", "no column named prompt"),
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
