"""Format 2: the options of WebUI's callers."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "webui_options",
        Column("owner", Text, primary_key=True),
        Column("caller", Text, primary_key=True),
        Column("options", JSON, nullable=False),
        Column("set_at", Double, nullable=False),
    )
