import socket
from functools import partial

from sdtriton.gateway.access import AccessConfig
from sdtriton.gateway.factory import create_gateway
from sdtriton.gateway.openai_api import routes
from support.gateway import EDITS, QUICK
from support.stock import open_base64
from support.torchserve import PNG, picture_of


def test_pictures_that_the_store_cannot_hold_come_in_the_response(server, api, monkeypatch):
    # With no strength, each picture is the same file.
    request = {"data": {**QUICK, "strength": 0, "n": 3, "response_format": "url"}, "files": {"image": PNG}}
    file = api.get(api.post(EDITS, **request).json()["data"][0]["url"]).content
    monkeypatch.setattr(routes, "LinkedImageStore", partial(routes.LinkedImageStore, 2 * len(file)))
    with create_gateway(socket.create_server(("127.0.0.1", 0)), AccessConfig(), [server.url("grpc")]) as gateway:
        evicted, *kept = api.post(gateway.url + EDITS, **request).json()["data"]
        assert "url" not in evicted and open_base64(evicted["b64_json"]).size == (32, 32)
        assert [picture_of(api.get(each["url"])).size for each in kept] == [(32, 32)] * 2
