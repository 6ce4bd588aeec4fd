"""Alembic runs this file. It migrates within the transaction that `Database.migrate` has begun."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
