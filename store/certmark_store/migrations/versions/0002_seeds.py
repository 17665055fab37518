"""The table of each question's seed, and a new start for unfinished jobs that sign for a model.

Workers of this revision read models more strictly, so nothing that earlier ones computed may be
signed. A restarted job keeps its seed and its class of device, and so its draws.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_RESTARTED = (
    "status IN ('queued', 'running', 'signing') "
    "AND kind IN ('certify_watermark', 'certify_inputs', 'verify_ownership')"
)


def upgrade() -> None:
    op.create_table(
        "seeds",
        sa.Column("project_id", sa.Text(), nullable=False),
        sa.Column("question", sa.Text(), nullable=False),
        sa.Column("seed", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["project_id"], ["projects.id"], name=op.f("fk_seeds_project_id")),
        sa.PrimaryKeyConstraint("project_id", "question", name=op.f("pk_seeds")),
    )
    # Jobs before shards, which is the order in which workers lock them.
    op.execute(
        "UPDATE jobs SET status = 'queued', state = NULL, ending = NULL, stage = NULL, "
        f"progress = 0, step = 0, seconds = 0 WHERE {_RESTARTED}"
    )
    # The new shards have new ids, so a worker that still holds an old one cannot answer.
    op.execute(f"DELETE FROM shards WHERE job_id IN (SELECT id FROM jobs WHERE {_RESTARTED})")
    op.execute(
        "INSERT INTO shards (job_id, is_advance, attempt, strikes, leased_until) "
        f"SELECT id, TRUE, 0, 0, 0 FROM jobs WHERE {_RESTARTED} ORDER BY id"
    )
