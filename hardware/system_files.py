"""Reads the files in /proc and /sys that describe the hardware."""

from pathlib import Path


def read_system_file(path: str | Path) -> str:
    """Returns the file's text, or "" if it can't be read. A container or a sandbox may hide any of these files."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
