"""Turn what a job's last `advance` returned into stored files and plain records."""

from certmark_core.data.dataset import Dataset
from certmark_core.jobs.protocol import Outcome, Product
from certmark_core.jobs.read_upload import reading_of
from certmark_core.models.model import Model
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.views import UploadKind
from certmark_store.blobs import Blobs, job_prefix, upload_prefix
from certmark_store.jobs import Ending, NewUpload
from certmark_store.tables import new_id
from certmark_worker.inputs import read_once


def store_ending(blobs: Blobs, job_id: str, outcome: Outcome) -> Ending:
    return Ending(
        result=outcome.result.model_dump(mode="json"),
        draft=outcome.draft,
        products={field: _store(blobs, product) for field, product in outcome.products.items()},
        outputs=[blobs.put_file(job_prefix(job_id), file) for file in outcome.outputs],
    )


def _store(blobs: Blobs, product: Product) -> NewUpload:
    """Read back like any upload, so later jobs use exactly what the user can download."""
    kind: UploadKind = "model" if isinstance(product.options, ModelOptions) else "dataset"
    upload_id = new_id(kind)
    files = tuple(blobs.put_file(upload_prefix(upload_id), file) for file in product.files)
    cache = read_once(blobs, upload_id, product.files, product.options)
    read = Model.load(cache) if kind == "model" else Dataset.load(cache)
    return NewUpload(
        id=upload_id,
        kind=kind,
        name=product.name,
        files=files,
        options=product.options.model_dump(mode="json"),
        reading=reading_of(read, product.files).model_dump(mode="json"),
    )
