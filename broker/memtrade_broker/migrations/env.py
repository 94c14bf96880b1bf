"""Alembic's entry point. The caller owns the connection and its transaction."""

from alembic import context

from memtrade_broker.tables import Table

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Table.metadata
)
context.run_migrations()
