import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.pipeline.images.input_image import InputImage
from support.pictures import file_of, make_photo


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP"])
def test_a_damaged_file_is_read_or_refused_by_name(file_format):
    whole = file_of(make_photo(24, 16), file_format)

    @settings(max_examples=60)
    @given(st.dictionaries(st.integers(0, len(whole) - 1), st.integers(0, 255), min_size=1, max_size=3))
    def check(changes):
        try:
            image = InputImage("init_image", bytes(changes.get(i, byte) for i, byte in enumerate(whole))).decode(
                "white"
            )
        except InvalidRequestError as error:
            assert str(error).startswith("init_image ")
        else:
            assert image.mode == "RGB"

    check()
