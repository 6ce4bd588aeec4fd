from concurrent.futures import ThreadPoolExecutor

from sdtriton.pipeline.images import input_image
from sdtriton.pipeline.request.rows import check_row
from sdtriton.runtime.triton.input_image_cache import InputImageCache
from support.pictures import difference, file_of, make_photo


def test_a_photo_is_decoded_once_for_its_request_and_for_no_other(demo, monkeypatch):
    def fit(group, seed=0, **cells):
        values = check_row({"prompt": b"", "init_image": file_of(make_photo(64, 48, seed)), **cells}, demo.manifest)
        return shared.resize(values, group).arrays["init_image"]

    decoded, decode, shared = [], input_image.decode_pixels, InputImageCache(demo.manifest)
    monkeypatch.setattr(input_image, "decode_pixels", lambda *arguments: decoded.append(1) or decode(*arguments))
    with ThreadPoolExecutor(4) as pool:
        assert all(difference(each, make_photo(64, 48)) == 0 for each in pool.map(fit, ["mine"] * 10))
    assert len(decoded) == 1
    assert difference(fit("mine", seed=1), make_photo(64, 48, 1)) == 0 and fit("mine", width=32).shape == (24, 32, 3)
    fit("yours"), fit(None), fit(None)
    assert len(decoded) == 6
