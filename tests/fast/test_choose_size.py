from hypothesis import given
from hypothesis import strategies as st

from sdtriton.client import InvalidRequestError
from sdtriton.pipeline.request.sizes import choose_size
from sdtriton.pipeline.spec.manifest import Limits

NATIVE = (512, 512)
photos = st.tuples(st.integers(1, 30_000), st.integers(1, 30_000))
all_limits = st.builds(Limits, st.integers(1, 2048), st.integers(1, 2048), st.just(4))
sides = st.none() | st.integers(-3, 3000)


def fits(size, limits):
    return min(size) >= 1 and max(size) <= limits.max_side and size[0] * size[1] <= limits.max_area


@given(photos, all_limits)
def test_any_photo_fits_and_keeps_its_shape(photo, limits):
    size, warnings = choose_size(None, None, photo, NATIVE, limits)
    assert fits(size, limits) and size[0] * size[1] <= 2.25 * 512 * 512
    assert bool(warnings) == (size != photo)
    if min(size) > 1:
        assert abs(size[0] * photo[1] - size[1] * photo[0]) <= max(photo)


@given(sides, sides, st.none() | photos, all_limits)
def test_a_side_that_is_given_is_kept_or_refused(width, height, photo, limits):
    try:
        size, _ = choose_size(width, height, photo, NATIVE, limits)
    except InvalidRequestError:
        assert (width, height) != (None, None)
        assert width is None or height is None or not fits((width, height), limits)
    else:
        assert fits(size, limits) and width in (None, size[0]) and height in (None, size[1])
