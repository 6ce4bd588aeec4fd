"""Works out the sizes that a request asks for, and those that the pipeline is to draw."""

from dataclasses import dataclass

from ...client.schemas import PipelineDescription
from ..errors import bad_request
from ..sizes import Size, scale_to_limit
from .fields import Request, Txt2Img

# What clients send unasked, and LibreChat always. These work even where the pipeline's limit is lower.
_STOCK_SIZES = ((512, 512), (1024, 1024))


@dataclass(frozen=True)
class Sizes:
    """`drawn` is smaller than `asked` if that is past the pipeline's limit."""

    asked: Size
    drawn: Size
    # As it was asked for. None without `enable_hr`.
    first_pass: Size | None = None

    @property
    def drawn_first_pass(self) -> Size:
        assert self.first_pass
        return scale_size(self.first_pass, self.drawn[0] / self.asked[0])


def choose_sizes(request: Request, description: PipelineDescription) -> Sizes:
    """A side that the request leaves out is the model's native one."""
    native_width, native_height = description["native_size"]
    size = request.width or native_width, request.height or native_height
    if not (isinstance(request, Txt2Img) and request.enable_hr):
        return Sizes(size, _drawn_size(size, description, "width", "width x height"))
    field, subject = "hr_scale", "hr_scale gives a size that"
    if request.hr_resize_x or request.hr_resize_y:
        field, subject = "hr_resize_x", "hr_resize_x and hr_resize_y give a size that"
    final = _second_pass_size(request, size)
    if final[0] < size[0] or final[1] < size[1]:
        raise bad_request(f"{subject} must be at least the first pass's {size[0]}x{size[1]}", field)
    return Sizes(final, _drawn_size(final, description, field, subject), size)


def scale_size(size: Size, scale: float) -> Size:
    # The small addition keeps 127.99999999 from losing a pixel.
    return max(1, int(size[0] * scale + 1e-9)), max(1, int(size[1] * scale + 1e-9))


def shrink_to_limit(size: Size, description: PipelineDescription) -> Size:
    return scale_size(size, scale_to_limit(size, description["max_size"]))


def _second_pass_size(request: Txt2Img, first_pass: Size) -> Size:
    (width, height), across, down = first_pass, request.hr_resize_x, request.hr_resize_y
    if not across and not down:
        return scale_size(first_pass, request.hr_scale)
    return across or down * width // height, down or across * height // width


def _drawn_size(size: Size, description: PipelineDescription, field: str, subject: str) -> Size:
    drawn = shrink_to_limit(size, description)
    if drawn != size and size not in _STOCK_SIZES:
        width, height = description["max_size"]
        message = (
            f"{subject} must have no more pixels than {width}x{height}, with sides up to {2 * max(width, height)}, "
            f"not {size[0]}x{size[1]}; ask for less, or raise export's --max-size"
        )
        raise bad_request(message, field)
    return drawn
