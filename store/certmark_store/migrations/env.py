"""Alembic's entry point. `Database.migrate` supplies the connection and the transaction."""

from alembic import context

from certmark_store.tables import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    transactional_ddl=True,
    render_as_batch=True,
)
with context.begin_transaction():
    context.run_migrations()
