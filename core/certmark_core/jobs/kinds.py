"""Every job kind, by name."""

from typing import Any

from certmark_core.jobs import (
    attack,
    certify_inputs,
    certify_watermark,
    embed,
    inspect,
    make_triggers,
    read_upload,
    recheck,
    train_robust,
    verify_ownership,
)
from certmark_core.jobs.protocol import JobKind

KINDS: dict[str, JobKind[Any]] = {
    module.KIND.spec.model_fields["kind"].default: module.KIND
    for module in (
        attack,
        certify_inputs,
        certify_watermark,
        embed,
        inspect,
        make_triggers,
        read_upload,
        recheck,
        train_robust,
        verify_ownership,
    )
}
