"""What must outlast a deleted job, sizes and quotas, which worker a job needs, and damaged uploads.

Earlier revisions kept the `inputs.zip` of a deleted trigger set. It is dropped here, and the sweep
collects its blob.
"""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_jobs = sa.table(
    "jobs",
    *map(sa.column, ("id", "project_id", "kind", "status", "seed")),
    *(sa.column(name, sa.JSON()) for name in ("spec", "result", "outputs")),
)
_uploads = sa.table(
    "uploads",
    *map(sa.column, ("id", "project_id", "kind")),
    *(sa.column(name, sa.JSON()) for name in ("files", "cache")),
)


def _of_project(table: str) -> tuple[sa.Column[str], sa.ForeignKeyConstraint]:
    name = op.f(f"fk_{table}_project_id")
    reference = sa.ForeignKeyConstraint(["project_id"], ["projects.id"], name=name)
    return sa.Column("project_id", sa.Text(), nullable=False), reference


def upgrade() -> None:
    op.create_table(
        "deleted_jobs",
        *_of_project("deleted_jobs"),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("code", sa.Text(), nullable=False),
        sa.Column("total", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint(
            "project_id", "kind", "status", "code", name=op.f("pk_deleted_jobs")
        ),
    )
    op.create_table(
        "quotas",
        *_of_project("quotas"),
        sa.Column("size", sa.BigInteger(), nullable=True),
        sa.PrimaryKeyConstraint("project_id", name=op.f("pk_quotas")),
    )
    op.add_column("workers", sa.Column("sampler", sa.Integer()))
    op.add_column("jobs", sa.Column("sampler", sa.Integer()))
    op.add_column("seeds", sa.Column("device", sa.Text()))
    op.add_column("uploads", sa.Column("is_damaged", sa.Boolean()))
    _note_triggers()
    _drop_leftovers()
    _note_sizes()


def _note_triggers() -> None:
    used = op.create_table(
        "used_as_triggers",
        sa.Column("upload_id", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["upload_id"],
            ["uploads.id"],
            name=op.f("fk_used_as_triggers_upload_id"),
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("upload_id", name=op.f("pk_used_as_triggers")),
    )
    named = _uploads.c.id.in_(sa.select(_jobs.c.spec["triggers"].as_string()))
    op.execute(used.insert().from_select(["upload_id"], sa.select(_uploads.c.id).where(named)))


def _drop_leftovers() -> None:
    # The whole trigger set follows from the seed of the job that made it.
    is_kept = sa.exists().where(_uploads.c.id == _jobs.c.result["dataset"].as_string())
    bereft = _jobs.c.kind == "make_triggers", _jobs.c.status == "succeeded", ~is_kept
    op.execute(_jobs.update().where(*bereft).values(outputs=[], seed=""))


def _note_sizes() -> None:
    sizes = op.create_table(
        "stored_sizes",
        sa.Column("owner_id", sa.Text(), nullable=False),
        *_of_project("stored_sizes"),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("owner_id", name=op.f("pk_stored_sizes")),
    )
    name = op.f("ix_stored_sizes_project_id_kind_size")
    op.create_index(name, "stored_sizes", ["project_id", "kind", "size"])
    uploads = op.get_bind().execute(sa.select(_uploads))
    stored = [(row, row.kind, row.files + (row.cache or {}).get("files", [])) for row in uploads]
    jobs = op.get_bind().execute(sa.select(_jobs.c.id, _jobs.c.project_id, _jobs.c.outputs))
    stored += [(row, "outputs", row.outputs) for row in jobs if row.outputs]
    op.bulk_insert(
        sizes,
        [
            {"owner_id": row.id, "project_id": row.project_id, "kind": kind}
            | {"size": sum(file["size"] for file in files)}
            for row, kind, files in stored
        ],
    )
