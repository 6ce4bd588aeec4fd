"""`Accept: image/*` on OpenAI's routes."""

import pytest

from support.gateway import EDITS, GENERATIONS, PROMPT, QUICK, problem_of
from support.pictures import TOLERANCE, difference
from support.torchserve import PHOTO, PNG, picture_of

ANY_IMAGE = {"Accept": "image/*"}
JSON = "application/json"


def test_both_routes_answer_with_the_picture(api, oracle):
    response = api.post(GENERATIONS, json=QUICK, headers=ANY_IMAGE)
    expected = oracle.draw(PROMPT, seed=int(response.headers["x-seed"]), steps=2, width=32, height=32)
    assert difference(picture_of(response), expected) <= TOLERANCE
    settings = {"prompt": PROMPT, "seed": 1, "steps": 2, "strength": 0.5}
    response = api.post(EDITS, data=settings, files={"image": PNG}, headers=ANY_IMAGE)
    assert difference(picture_of(response), oracle.draw(**settings, init_image=PHOTO)) <= TOLERANCE


@pytest.mark.parametrize(
    ("accept", "fields", "answer"),
    [
        ("", {}, JSON),
        ("*/*", {}, JSON),
        ("application/json, text/plain, */*", {}, JSON),
        ("application/json, image/*", {}, JSON),
        ("image/*;q=0.5, */*", {}, JSON),
        ("image/*;q=0", {}, JSON),
        ("text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8", {}, JSON),
        # Java's default.
        ("text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", {}, JSON),
        ("image/*, application/json;q=0.1", {"n": 2}, JSON),
        ("image/*, */*", {}, "image/png"),
        ("IMAGE/JPEG", {}, "image/jpeg"),
        ("image/png; q=0.4, image/webp; q=0.9, application/json; q=0.5", {}, "image/webp"),
        ("image/*, image/png;q=0", {}, "image/jpeg"),
        ("image/*", {"output_format": "webp", "response_format": "url"}, "image/webp"),
        ("image/jpeg", {"size": "256x256", "output_compression": 50}, "image/jpeg"),
    ],
)
def test_the_best_ranked_type_is_sent(api, accept, fields, answer):
    response = api.post(GENERATIONS, json={**QUICK, "steps": 1, **fields}, headers={"Accept": accept})
    assert response.status_code == 200 and response.headers["content-type"] == answer
    if answer != JSON:
        assert picture_of(response).get_format_mimetype() == answer


@pytest.mark.parametrize(
    ("accept", "fields", "status", "param"),
    [
        ("image/*", {"n": 2}, 400, "n"),
        ("image/*", {"stream": True}, 400, "stream"),
        ("image/*", {"steps": 0}, 400, "steps"),
        ("image/gif", {}, 406, "output_format"),
        ("image/png", {"output_format": "jpeg"}, 406, "output_format"),
    ],
)
def test_an_error_is_json_all_the_same(api, accept, fields, status, param):
    response = api.post(GENERATIONS, json={**QUICK, **fields}, headers={"Accept": accept})
    assert problem_of(response, status)["param"] == param
