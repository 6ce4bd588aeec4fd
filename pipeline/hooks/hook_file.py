"""Imports a hooks file, and finds its functions."""

import inspect
import sys
import traceback
import types
from collections.abc import Callable

from .errors import MisuseError

# The arguments that each hook is called with.
_ARGUMENTS = {"before": ("request",), "after": ("request", "result")}
_MODULE = "sdtriton_hooks"


def import_hooks(source: bytes, path: str) -> dict[str, Callable[..., object]]:
    """Runs the file's code, and returns its hooks by name. Whatever is wrong with it, this raises MisuseError."""
    if b"\0" in source:
        raise MisuseError("it is not UTF-8 text; save it as UTF-8")
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = path
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException as error:
        raise MisuseError(_describe_failure(error, path)) from error
    hooks = {name: vars(module)[name] for name in _ARGUMENTS if name in vars(module)}
    if not hooks:
        raise MisuseError("it defines no hook; write `def before(request):`, `def after(request, result):` or both")
    for name, hook in hooks.items():
        if not _can_be_called(hook, _ARGUMENTS[name]):
            raise MisuseError(f"{name} must be a plain function: `def {name}({', '.join(_ARGUMENTS[name])}):`")
    return hooks


def _can_be_called(hook: Callable[..., object], arguments: tuple[str, ...]) -> bool:
    try:
        inspect.signature(hook).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return not inspect.iscoroutinefunction(hook) and not inspect.isgeneratorfunction(hook)


def _describe_failure(error: BaseException, path: str) -> str:
    if isinstance(error, SyntaxError) and error.filename == path:
        problem = f"line {error.lineno}: {error.msg}"
        if "unicode error" in error.msg and "decode byte" in error.msg:
            problem += "; save it as UTF-8"
        return problem
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    if lines:
        problem = f"line {lines[-1]}: {problem}"
    if isinstance(error, ModuleNotFoundError | FileNotFoundError):
        problem += "; only this one file is copied, so install what it needs, and name other files by their whole path"
    return problem
