"""Turn what a job's last `advance` returned into stored files and plain records."""

from certmark_core.jobs.protocol import Outcome, Product
from certmark_core.jobs.read_upload import reading_of
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.views import UploadKind
from certmark_store.blobs.files import prefix
from certmark_store.jobs import Ending, NewUpload
from certmark_store.tables import new_id
from certmark_worker.inputs import StoredInputs
from certmark_worker.readings import read_files


def store_ending(inputs: StoredInputs, outcome: Outcome) -> Ending:
    under = prefix(inputs.claim.project, "jobs", inputs.claim.job)
    return Ending(
        result=outcome.result.model_dump(mode="json"),
        draft=outcome.draft,
        products={field: _store(inputs, product) for field, product in outcome.products.items()},
        outputs=[inputs.store.blobs.put_file(under, file) for file in outcome.outputs],
    )


def _store(inputs: StoredInputs, product: Product) -> NewUpload:
    """Read back like any upload, so later jobs use exactly what the user can download."""
    kind: UploadKind = "model" if isinstance(product.options, ModelOptions) else "dataset"
    upload_id, read = new_id(kind), read_files(product.files, product.options)
    under = prefix(inputs.claim.project, "uploads", upload_id)
    return NewUpload(
        id=upload_id,
        kind=kind,
        name=product.name,
        files=tuple(inputs.store.blobs.put_file(under, file) for file in product.files),
        options=product.options.model_dump(mode="json"),
        reading=reading_of(read, product.files).model_dump(mode="json"),
        cache=inputs.readings.store_cache(under, read),
    )
