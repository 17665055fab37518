"""A folder's tokenizer, as `AutoTokenizer` loads it, in the form that `tokenizers` runs alone."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numpy.typing import NDArray

from certmark_core.data.messages import quoted, refusing_damage
from certmark_core.data.tokens import MAX_VOCABULARY, UNCUT, Tokens, is_text, refusing_tokenizer
from certmark_core.graph.refusals import refusing
from certmark_core.graph.text_graph import LENGTHS, TextSettings
from certmark_core.models.folder.files import Folder, Json, leaves, require_modest
from certmark_core.models.folder.networks import TEXT_TYPES
from certmark_core.models.folder.offline_copy import offline_copy, other_reading
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from certmark_core.schemas.folders import CONFIG, OTHER_VOCABULARY, TOKENIZER_SETTINGS, VOCABULARIES

# Other classes open word lists or fetch tables from the hub as they are made.
_CLASSES = re.compile(
    "(Albert|Bart|Bert|Camembert|Deberta|DebertaV2|DistilBert|Electra|GPT2|MobileBert|MPNet"
    "|PreTrained|Roberta|XLMRoberta)Tokenizer(Fast)?|TokenizersBackend"
)
# A type chooses the class too. These three are run from ONNX only.
_TYPES = (*TEXT_TYPES, "bart", "deberta", "modernbert", None)
# Only these settings may hold text, since any other might be taken for a path.
_TEXTS = re.compile(
    r".*_tokens?|added_tokens_decoder|(tokenizer|processor)_class|(padding|truncation)(_side)?"
    r"|truncation_strategy|errors|never_split|backend|model_input_names|vocab_type|prepend_scheme"
    r"|replacement|return_tensors"
)
# These count their positions from after the padding's id.
_COUNT_PAST_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")
_SETTINGS, _SPECIAL = "tokenizer_config.json", "special_tokens_map.json"
_MOST_STEPS, _MOST_GROWTH = 12, 64
_PROBES = ["A café, at 5:30 — OK? 你好", " two  spaces\tand\nlines ", "word " * 2 * LENGTHS[-1]]


def text_settings(folder: Folder) -> TextSettings:
    config = folder.document(CONFIG)
    with refusing(CONFIG):
        pad = max(0, int(config.get("pad_token_id") or 0))
        most = min(int(config.get("max_position_embeddings") or LENGTHS[-1]), 2**20)
        most -= (pad + 1) * (config.get("model_type") in _COUNT_PAST_PADDING)
    if folder.beside.keys().isdisjoint(VOCABULARIES[:3]):
        return TextSettings(most, pad)
    with refusing_tokenizer():
        tokenizer = _loaded(folder, config)
        most = int(min(most, tokenizer.model_max_length, LENGTHS[-1]))
        pad = pad if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        probes = [*_PROBES, " and ".join(tokenizer.all_special_tokens)]
        wanted = tokenizer(probes, truncation=True, max_length=most, return_token_type_ids=True)
        document = tokenizer.backend_tokenizer.to_str()
        ours = Tokens(MAX_VOCABULARY, pad, document).encoded(probes, most)
        # The document does not say whether special tokens are split.
        is_split = tokenizer.backend_tokenizer.encode_special_tokens
        is_unsaid = is_split or json.loads(document)["model"].get("dropout")
        if is_unsaid or ours != wanted["input_ids"] or any(map(any, wanted["token_type_ids"])):
            raise _unusable("its ids are random, or do not follow from tokenizer.json alone")
        _require_same_tokenizer(folder, document, pad, probes)
    return TextSettings(most, pad, document)


def require_same_ids(files: Sequence[NamedFile], tokens: Tokens, x: NDArray[Any]) -> None:
    """Refuse a folder whose own tokenizer gives any text among the inputs `x` other ids."""
    if tokens.tokenizer is not None and is_text(x):
        texts = [each.decode() for each in x.tolist()]
        with refusing_tokenizer():
            _require_same_tokenizer(folder := Folder.of(files), tokens.tokenizer, tokens.pad, texts)
            if VOCABULARIES[0] in folder.beside:
                _require_stored_alike(folder, texts, tokens.encoded(texts, UNCUT))


def may_pad_otherwise(files: Sequence[NamedFile], tokens: Tokens, *, is_padded: bool) -> bool:
    """Whether texts may reach the model with other padding than ours. `is_padded` if we added any.

    A server that takes tokenizer.json as it stands pads as that file says.
    """
    from tokenizers import Tokenizer

    if tokens.tokenizer is None:
        return is_padded  # Nothing confirms the padding's id.
    if tokens.is_fixed and not is_padded:
        return False
    with refusing_tokenizer():
        folder, own = Folder.of(files), {}
        if VOCABULARIES[0] in folder.beside:
            own = Tokenizer.from_buffer(folder.content(VOCABULARIES[0])).padding or {}
        if not tokens.is_fixed:
            return bool(is_padded or own.get("length") or own.get("pad_to_multiple_of"))
        named = _loaded(folder, folder.document(CONFIG)).pad_token_id
        ours = {"pad_id": tokens.pad, "pad_type_id": 0, "direction": "right"}
        is_same = named == tokens.pad and all(own.get(key, it) == it for key, it in ours.items())
        return not is_same


def _require_stored_alike(folder: Folder, texts: list[str], wanted: list[Any]) -> None:
    """`AutoTokenizer` takes tokenizer.json as it stands for some names of the folder, and servers
    with no Python always do. Only triggers are compared, as honest files differ on odd texts.
    """
    from tokenizers import Tokenizer

    stored = Tokenizer.from_buffer(folder.content(VOCABULARIES[0]))
    pads_left = (stored.padding or {}).get("direction") == "left"
    stored.no_padding()  # It could be of any size.
    found = stored.encode_batch_fast(texts)
    if (
        pads_left
        or [each.ids for each in found] != wanted
        or any(any(each.type_ids) for each in found)
    ):
        raise other_reading(f"{VOCABULARIES[0]} by itself gives a trigger other ids")


def _require_same_tokenizer(folder: Folder, document: str, pad: int, probes: list[str]) -> None:
    """As `AutoTokenizer` loads it from the whole folder, and as the class that it names does.

    MLflow, and many users, call that class directly.
    """
    import transformers

    named = folder.document(_SETTINGS).get("tokenizer_class") or "AutoTokenizer"
    wanted = Tokens(MAX_VOCABULARY, pad, document).encoded(probes, UNCUT)
    with offline_copy(folder) as place:
        for name in dict.fromkeys(("AutoTokenizer", named)):
            theirs = getattr(transformers, name).from_pretrained(place, trust_remote_code=False)
            given = theirs(probes, verbose=False)  # With no option, as a pipeline calls it.
            if (
                _rules(theirs.backend_tokenizer.to_str()) != _rules(document)
                or given["input_ids"] != wanted
                or any(map(any, given.get("token_type_ids", ())))
                or theirs.pad_token_id not in (None, pad)
            ):
                raise other_reading(f"{name} loads another tokenizer from it")
            # A pipeline makes its batches by these.
            if theirs.padding_side != "right" or "attention_mask" not in given:
                raise InputError(
                    "bad_tokenizer",
                    "The folder's tokenizer pads on the left or gives no attention mask, so a "
                    "text would get another answer in a batch.",
                    f"Take `padding_side` and `model_input_names` out of {_SETTINGS}, and "
                    f"`padding` out of {VOCABULARIES[0]}.",
                )


def _rules(document: str) -> Json:
    """Those that turn a text into ids. Each call sets anew how to pad and to cut."""
    return {**json.loads(document), **dict.fromkeys(("decoder", "padding", "truncation"))}


def _unusable(why: str) -> InputError:
    return InputError(
        "bad_tokenizer",
        f"The folder's tokenizer is not used, since {why}.",
        "Take its files out of the folder, and give data as `input_ids` and `attention_mask`.",
    )


def _loaded(folder: Folder, config: Json) -> Any:
    """From a folder of our own, with only such files as a tokenizer reads."""
    from transformers import AutoTokenizer

    documents = {name: folder.settings(name) for name in folder.beside.keys() & TOKENIZER_SETTINGS}
    for key, value in (item for each in documents.values() for item in each.items()):
        if not _TEXTS.fullmatch(key) and any(type(leaf) is str for _, leaf in leaves(value)):
            raise _unusable(f"its setting {quoted(key)} could name files from elsewhere")
    # The library lets this file override any argument, even the paths that it found itself.
    if odd := [key for key in folder.document(_SPECIAL) if not re.fullmatch(".*_tokens?", key)]:
        raise _unusable(f"{_SPECIAL} sets {quoted(odd[0])}, which is no token")
    chosen = {key: folder.settings(CONFIG).get(key) for key in ("model_type", "tokenizer_class")}
    named = [each.get("tokenizer_class") for each in (*documents.values(), chosen)]
    odd = [name for name in filter(None, named) if not _CLASSES.fullmatch(name)]
    if odd or chosen["model_type"] not in _TYPES:
        raise _unusable(
            f"{quoted(str((*odd, chosen['model_type'])[0]))} is not one that certmark builds"
        )
    others = [file.name for file in folder.files if OTHER_VOCABULARY.search(file.name)]
    if others and VOCABULARIES[0] not in folder.beside:
        raise other_reading(f"{quoted(others[0])} could be taken for its vocabulary")
    _require_affordable(folder, documents)
    with TemporaryDirectory() as scratch:
        folder.copy_to(Path(scratch), *VOCABULARIES)
        for name, document in (documents | {CONFIG: chosen}).items():
            Path(scratch, name).write_text(json.dumps(document), encoding="utf-8")
        return AutoTokenizer.from_pretrained(
            scratch, local_files_only=True, trust_remote_code=False
        )


def _require_affordable(folder: Folder, settings: dict[str, Json]) -> None:
    """The library is in Rust, where running out of memory ends the process."""
    whole = folder.document(VOCABULARIES[0])
    tables = {name: folder.document(name) for name in ("vocab.json", "added_tokens.json")}
    with refusing_damage(VOCABULARIES[0]):
        tables[VOCABULARIES[0]] = {key: whole.get(key) for key in ("model", "added_tokens")}
        for name, each in settings.items():
            tables[name] = {"ids": [int(key) for key in each.get("added_tokens_decoder") or ()]}
        steps = list(leaves([whole.get("normalizer"), whole.get("pre_tokenizer")]))
        growth = math.prod(
            max(1, len(text)) for key, text in steps if key in ("content", "prepend")
        )
    for name, table in tables.items():
        require_modest(table, MAX_VOCABULARY, name)
    if growth > _MOST_GROWTH or sum(key == "type" for key, _ in steps) > _MOST_STEPS:
        raise _unusable("its rules could make a text very much longer")
