"""Which worker a job needs, and which uploads are damaged."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("workers", sa.Column("sampler", sa.Integer()))
    op.add_column("jobs", sa.Column("sampler", sa.Integer()))
    op.add_column("seeds", sa.Column("device", sa.Text()))
    op.add_column("uploads", sa.Column("is_damaged", sa.Boolean()))
