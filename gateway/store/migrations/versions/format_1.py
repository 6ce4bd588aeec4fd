"""Format 1: keys, usage, jobs, files and webhooks."""

import secrets

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, Text, text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table("stores", Column("id", Text, primary_key=True), Column("has_marker", Boolean, nullable=False))
    op.create_table(
        "api_keys",
        Column("id", Text, primary_key=True),
        Column("name", Text, nullable=False),
        Column("secret_hash", Text, nullable=False),
        Column("weight", Double, nullable=False),
        Column("max_priority", Integer, nullable=False),
        Column("daily_seconds", Double),
        Column("pipelines", JSON),
        Column("loras", JSON),
        Column("webhook_url", Text),
        Column("webhook_secret", Text),
        Column("created_at", Double, nullable=False),
        Column("revoked_at", Double),
        Index(
            "api_keys_by_name",
            "name",
            unique=True,
            sqlite_where=text("revoked_at IS NULL"),
            postgresql_where=text("revoked_at IS NULL"),
        ),
    )
    op.create_table(
        "usage",
        Column("day", Text, primary_key=True),
        Column("key_name", Text, primary_key=True),
        Column("pipeline", Text, primary_key=True),
        Column("pictures", BigInteger, nullable=False),
        Column("device_seconds", Double, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("owner", Text, nullable=False),
        Column("job_id", Text, nullable=False),
        Column("idempotency_key", Text),
        Column("fingerprint", Text),
        Column("request_id", Text, nullable=False),
        Column("pipeline", Text, nullable=False),
        Column("priority", Integer, nullable=False),
        Column("image_count", Integer, nullable=False),
        Column("state", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("queued_at", Double, nullable=False),
        Column("ended_at", Double),
        Column("expires_at", Double, nullable=False),
        Column("interruptions", Integer, nullable=False),
        Column("lease", Text),
        Column("lease_until", Double),
        Column("size", BigInteger, nullable=False),
        Column("files", JSON, nullable=False),
        Column("request", JSON),
        Column("result", JSON),
        Index("jobs_by_id", "owner", "job_id", unique=True),
        Index("jobs_by_idempotency_key", "owner", "idempotency_key", unique=True),
        Index("jobs_by_owner", "owner", "number"),
        Index("jobs_by_turn", "state", "owner", "pipeline", "priority", "queued_at"),
        Index("jobs_by_expiry", "expires_at"),
    )
    op.create_table("space", Column("owner", Text, primary_key=True), Column("size", BigInteger, nullable=False))
    op.create_table(
        "expiring_files",
        Column("name", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("size", BigInteger, nullable=False),
        Column("expires_at", Double, nullable=False),
        Index("expiring_files_by_expiry", "expires_at"),
    )
    op.create_table(
        "webhook_deliveries",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("payload", Text, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("due_at", Double, nullable=False),
        Index("webhook_deliveries_by_turn", "owner", "due_at"),
    )
    op.execute(text("INSERT INTO stores VALUES (:id, false)").bindparams(id=secrets.token_hex(8)))
