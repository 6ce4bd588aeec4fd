#!/bin/sh
# make-venv.sh FOLDER [PYTHON]: makes a virtual environment from a Python that the server can use.
# diffusers needs 3.11 or later; the embedded Triton needs numpy 1, which ends at 3.12.
set -eu
folder=$1

# Prints what is wrong with the Python that runs it, if anything.
probe='
import glob, importlib.util, sys, sysconfig
version = "%d.%d" % sys.version_info[:2]
library = "libpython%s.so.1.0" % version
folders = (sysconfig.get_config_var("LIBDIR"), sys.base_prefix + "/lib")
if not (3, 11) <= sys.version_info[:2] <= (3, 12):
    print("is version " + version)
elif not any(glob.glob("%s/%s%s" % (folder, below, library)) for folder in folders for below in ("", "*/")):
    print("lacks %s (Debian and Ubuntu: apt install libpython%s)" % (library, version))
elif not importlib.util.find_spec("ensurepip"):
    print("lacks venv (Debian and Ubuntu: apt install python%s-venv)" % version)
'

if [ "$(uname -s)" != Linux ]; then
    echo "The server needs Linux (on Windows, WSL 2). For the client alone, run: pip install ." >&2
    exit 1
fi
if [ -x "$folder/bin/pip" ] && problem=$("$folder/bin/python" -c "$probe" 2>/dev/null); then
    [ -z "$problem" ] && exit 0
    echo "The Python in $folder $problem. Remove $folder, and try again." >&2
    exit 1
fi

if [ $# -gt 1 ]; then
    set -- "$2"
else
    set -- python3.11 python3.12 python3 \
        "${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/3.1[12]*/bin/python \
        "${HOME:-}"/.local/share/uv/python/cpython-3.1[12]*/bin/python3
fi
problems=
for python in "$@"; do
    problem=$("$python" -c "$probe" 2>/dev/null) || continue
    if [ -z "$problem" ]; then
        echo "Making $folder with $python ($("$python" --version))"
        exec "$python" -m venv "$folder"
    fi
    problems="$problems
  $python $problem"
done
echo "The server needs Python 3.11 or 3.12 with its shared library, and none was found.$problems
Install one, or name yours: make demo PYTHON=/path/to/python" >&2
exit 1
