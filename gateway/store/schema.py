"""The store's tables, as they are now. A change here needs a migration too. Times are seconds since 1970."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text, text

# The last migration's revision.
FORMAT_VERSION = "2"

metadata = MetaData()

# It has one row. store.py explains the marker.
stores = Table("stores", metadata, Column("id", Text, primary_key=True), Column("has_marker", Boolean, nullable=False))

# A revoked key stays, so that a server which has ever had keys never opens to all.
keys = Table(
    "api_keys",
    metadata,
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

usage = Table(
    "usage",
    metadata,
    # In UTC, as YYYY-MM-DD.
    Column("day", Text, primary_key=True),
    Column("key_name", Text, primary_key=True),
    Column("pipeline", Text, primary_key=True),
    Column("pictures", BigInteger, nullable=False),
    Column("device_seconds", Double, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    # A key's id. A later key of the same name has another, and so doesn't see these jobs.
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
    # When a job that has not ended is given up, or one that has is deleted.
    Column("expires_at", Double, nullable=False),
    Column("interruptions", Integer, nullable=False),
    # While it runs: a token for this try, and when other gateways may take it that the one with the token has died.
    Column("lease", Text),
    Column("lease_until", Double),
    # What it counts as against the cap.
    Column("size", BigInteger, nullable=False),
    # The names of its photos until it ends, and then of its pictures.
    Column("files", JSON, nullable=False),
    Column("request", JSON),
    Column("result", JSON),
    Index("jobs_by_id", "owner", "job_id", unique=True),
    Index("jobs_by_idempotency_key", "owner", "idempotency_key", unique=True),
    Index("jobs_by_owner", "owner", "number"),
    Index("jobs_by_turn", "state", "owner", "pipeline", "priority", "queued_at"),
    Index("jobs_by_expiry", "expires_at"),
)

# The sum of each owner's jobs' sizes, so that checking the cap takes no longer in a large store.
space = Table("space", metadata, Column("owner", Text, primary_key=True), Column("size", BigInteger, nullable=False))

# Every file in the storage is named either here or by a job, so a crash leaves none behind for ever.
expiring_files = Table(
    "expiring_files",
    metadata,
    Column("name", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("expires_at", Double, nullable=False),
    Index("expiring_files_by_expiry", "expires_at"),
)

deliveries = Table(
    "webhook_deliveries",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("payload", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("webhook_deliveries_by_turn", "owner", "due_at"),
)

# What each caller of WebUI's API has set, such as its model.
webui_options = Table(
    "webui_options",
    metadata,
    # A key's id.
    Column("owner", Text, primary_key=True),
    Column("caller", Text, primary_key=True),
    Column("options", JSON, nullable=False),
    Column("set_at", Double, nullable=False),
)
