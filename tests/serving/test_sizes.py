import pytest
from PIL import Image

from support.pictures import difference, make_photo


@pytest.mark.parametrize("size", [(512, 520), (864, 1152), (565, 848), (1, 1), (2048, 3), (7, 9)])
def test_a_picture_has_exactly_the_size_asked_for(tiny_client, size):
    result = tiny_client.generate("", width=size[0], height=size[1], steps=1, guidance_scale=1)
    assert result.image.size == (result.info["width"], result.info["height"]) == size


@pytest.mark.parametrize("size", [(768, 768), (565, 848), (1, 1)])
def test_with_no_size_a_photo_keeps_its_own(tiny_client, size):
    result = tiny_client.generate("", init_image=make_photo(*size), steps=1)
    assert (result.image.size, result.info["warnings"]) == (size, [])


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"width": 30}, (30, 20)),
        ({"height": 80}, (120, 80)),
        ({"width": 50, "height": 70, "resize_mode": "stretch"}, (50, 70)),
    ],
)
def test_a_photo_is_scaled_to_the_sides_given(client, given, size):
    photo = make_photo(300, 200)
    picture = client.generate("", init_image=photo, strength=0, **given).image
    assert difference(picture, photo.resize(size, Image.Resampling.LANCZOS)) == 0
