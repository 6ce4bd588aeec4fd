"""The program that runs hooks, one call at a time: `python -m sdtriton.pipeline.hooks.child SOCKET`.

It is sent the hooks file, and then calls. It answers each with a `Reply`. process.py is the other end.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from PIL import Image

from ...client.errors import InvalidRequestError
from ...client.fields import Values
from .errors import MisuseError
from .hook_file import import_hooks
from .process import Reply
from .request import Request, changes_of
from .result import Result, added_info, final_image

_PR_SET_PDEATHSIG = 1
# A busy hook gets a quarter of a core that the worker wants too.
_NICENESS = 5
_MAX_MESSAGE_CHARACTERS = 1000

Hook = Callable[..., object]


def call_before(hook: Hook, values: Values, prompts: dict[str, str]) -> Values:
    """Returns the inputs that the hook changed."""
    request = Request(values, prompts)
    returned = hook(request)
    if returned is not None and returned is not request:
        raise MisuseError("it returned a value, which has no effect; set the request's attributes instead")
    return changes_of(request)


def call_after(
    hook: Hook, values: Values, prompts: dict[str, str], image: Image.Image, info: dict[str, Any]
) -> tuple[Image.Image, dict[str, Any]]:
    """Returns the final image, and what the hook added to `info`."""
    result = Result(image, info)
    returned = hook(Request(values, prompts), result)
    if returned is not None and returned is not result and returned is not result.image:
        raise MisuseError("it returned a value, which has no effect; set result.image instead")
    return final_image(result, info["output_format"]), added_info(result, info)


_CALLS: dict[str, Callable[..., object]] = {"before": call_before, "after": call_after}


def main(connection: Connection) -> None:
    # Even a hook that never returns must end with the server. Ctrl-C is the server's to handle.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, lambda *_: None)
    os.set_inheritable(connection.fileno(), False)
    os.nice(_NICENESS)
    try:
        hooks = import_hooks(*connection.recv())
    except MisuseError as error:
        connection.send(Reply(problem=str(error), details=traceback.format_exc()))
        return
    connection.send(Reply(list(hooks)))
    faulthandler.enable()
    while True:
        connection.send(_answer(hooks, *connection.recv()))


def _answer(hooks: dict[str, Hook], name: str, seconds: float, arguments: tuple[Any, ...]) -> Reply:
    # Just before it is killed, the log is told where it hangs.
    faulthandler.dump_traceback_later(0.9 * seconds)
    try:
        return Reply(_CALLS[name](hooks[name], *arguments))
    except InvalidRequestError as error:
        return Reply(problem=_as_message(error), is_invalid=True)
    except MisuseError as error:
        return Reply(problem=f"failed: {_as_message(error)}", details=traceback.format_exc())
    except BaseException as error:
        # Not its message, which may hold paths or secrets.
        problem = f"failed with {type(error).__name__}; the server's log has the details"
        return Reply(problem=problem, details=traceback.format_exc())
    finally:
        faulthandler.cancel_dump_traceback_later()


def _as_message(error: Exception) -> str:
    """A hook may quote the caller's text, which can be of any length, and need not be valid UTF-8."""
    return str(error)[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode().replace("\0", " ")


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        main(Connection(int(sys.argv[1])))
