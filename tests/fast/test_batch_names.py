"""How `ops query` names pictures, and which of them `--resume` takes to be there."""

import pytest

from sdtriton.client import InvalidRequestError
from sdtriton.client.files.image_requests import expand_requests
from sdtriton.client.files.image_saver import ImageSaver, require_distinct_filenames
from sdtriton.client.files.prompts import PromptEntry, read_prompts
from sdtriton.client.files.resuming import SavedImages


def requests_in(tmp_path, rows):
    (tmp_path / "list.csv").write_text(f"prompt,filename\n{rows}", "utf-8")
    return list(expand_requests(read_prompts(tmp_path / "list.csv", print), {}, 1, tmp_path / "list.csv"))


@pytest.mark.parametrize("name", ["../a.png", "/etc/a", "a\\..\\..\\b", "C:\\a.png", "folder/", ".", "a\tb", "é" * 130])
def test_a_filename_stays_inside_the_output_folder(tmp_path, name):
    with pytest.raises(InvalidRequestError, match="line 2: filename must"):
        requests_in(tmp_path, f"a circle,{name}\n")


def test_a_filename_may_have_what_people_type(tmp_path):
    [request] = requests_in(tmp_path, "a circle,Lili\u00a0👨\u200d👩.png\n")
    assert request.filename == "Lili\u00a0👨\u200d👩.png"


def test_two_pictures_cannot_have_one_name(tmp_path):
    require_distinct_filenames(requests_in(tmp_path, "a,cat.png\nb,cat.jpg\n"))
    with pytest.raises(InvalidRequestError, match=r"line 3: .*line 2 is; rename one"):
        require_distinct_filenames(requests_in(tmp_path, "a,cat.png\nb,Cat\n"))


@pytest.mark.parametrize(
    ("output", "prompts", "inputs", "files", "expected"),
    [
        ("", ["a cat"], {}, ["a-cat-77.png", "a-cat-5.jpg", "a-dog-1.png", "a-cat-3.txt"], [1, 2]),
        ("", ["a cat"], {"seed": 4}, ["a-cat-77.png", "a-cat-5.png"], [2]),
        ("", ["a cat", "2 dogs"], {}, ["01-a-cat-9.png", "2-a-dog-9.png", "4-2-dogs-9.png"], [1, 4]),
        ("out.png", ["a cat"], {}, ["out-3.png", "out.png"], [3]),
    ],
)
def test_which_pictures_are_there(tmp_path, output, prompts, inputs, files, expected):
    for name in files:
        (tmp_path / name).write_text("picture")
    # What a kill may leave.
    (tmp_path / "a-cat-4.png").touch()
    entries = [PromptEntry(None, {"prompt": prompt}) for prompt in prompts]
    saved = SavedImages(ImageSaver(str(tmp_path / output), 3 * len(prompts), len(prompts) > 1, False))
    assert [request.number for request in expand_requests(entries, inputs, 3) if saved.has(request)] == expected
