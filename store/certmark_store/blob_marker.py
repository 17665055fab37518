"""SHIM"""

from certmark_store.store import confirming_damage as doubting_damage
from certmark_store.store import probing_blobs as starting
from certmark_store.store import require_marker as require_mark
from certmark_store.store import set_marker as set_mark
