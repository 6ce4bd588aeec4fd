"""The previews that are on their way from a worker to `<name>_stream`."""

from ...client.result import PREVIEWS_KEPT, Preview
from .database import Database

# The request parameter in which `<name>_stream` tells the ensemble where it waits for previews.
CHANNEL_PARAMETER = "preview_channel"

SCHEMA = """
CREATE TABLE IF NOT EXISTS preview_channels (channel TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS previews (channel TEXT, step INTEGER, steps INTEGER, file BLOB);
"""


class PreviewTable:
    """Each open stream has a channel, which holds its newest previews. Nothing is kept for a closed one."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self, channel: str) -> None:
        self._database.write("INSERT INTO preview_channels VALUES (?)", channel)

    def close(self, channel: str) -> None:
        with self._database.transaction():
            self._database.write("DELETE FROM preview_channels WHERE channel = ?", channel)
            self._database.write("DELETE FROM previews WHERE channel = ?", channel)

    def put(self, channel: str, preview: Preview) -> None:
        with self._database.transaction():
            self._database.write(
                "INSERT INTO previews SELECT channel, ?, ?, ? FROM preview_channels WHERE channel = ?",
                *(preview.step, preview.steps, preview.data, channel),
            )
            self._database.write(
                "DELETE FROM previews WHERE rowid IN "
                "(SELECT rowid FROM previews WHERE channel = ? ORDER BY step DESC LIMIT -1 OFFSET ?)",
                *(channel, PREVIEWS_KEPT),
            )

    def take(self, channel: str) -> Preview | None:
        """Returns the channel's oldest preview, and deletes it."""
        row = self._database.read_one(
            "SELECT file, step, steps FROM previews WHERE channel = ? ORDER BY step LIMIT 1", channel
        )
        if row is None:
            return None
        preview = Preview(*row)
        self._database.write("DELETE FROM previews WHERE channel = ? AND step = ?", channel, preview.step)
        return preview
