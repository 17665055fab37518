"""Texts and stored token ids, as the rows of ids that a text model's graph takes.

A row holds a text's ids, and then PADDING. Ids are float32, like every other input, which holds
them exactly.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from certmark_core.data.messages import printable, shape_text
from certmark_core.schemas.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

PADDING = -1
MAX_VOCABULARY = 2**20
# A number of tokens at which no text is cut.
UNCUT = 2**24


def is_text(x: NDArray[Any]) -> bool:
    """A data set holds its texts as UTF-8, one to a row."""
    return x.dtype.kind == "S"


@dataclass(frozen=True)
class Tokens:
    """What a text model takes: ids below `vocabulary`, with `pad` in the places that are unused.

    `tokenizer` is the JSON of the `tokenizers` library, if the model's files have one.
    With `is_fixed`, the file takes one number of tokens alone, so every text is padded to that.
    """

    vocabulary: int
    pad: int = 0
    tokenizer: str | None = None
    is_fixed: bool = False

    def require_fit(self, x: NDArray[Any], most: int) -> None:
        """Refuse stored inputs that are neither texts nor rows of up to `most` of its ids."""
        if is_text(x):
            self.opened(most)
            return
        if x.ndim != 2 or x.dtype == np.uint8 or (x % 1).any():
            raise InputError(
                "shape_mismatch",
                f"The model takes text, and the data holds numbers shaped {shape_text(x.shape[1:])}"
                " that are not token ids.",
                "Upload labelled text, with `text_column` for a table that also has numbers, or "
                "`input_ids` and `attention_mask` as arrays of int64.",
            )
        used = x != PADDING
        faults = {
            f"has an id outside the model's 0 to {self.vocabulary - 1:,}": (
                used & ((x < 0) | (x >= self.vocabulary))
            ),
            "does not start with its tokens and end with its padding": np.column_stack(
                [~used[:, 0], used[:, 1:] > used[:, :-1]]
            ),
            f"has more than the {most:,} tokens that the model takes": used[:, most:],
        }
        for fault, places in faults.items():
            if places.any():
                raise InputError(
                    "bad_token_ids",
                    f"Row {int(places.any(1).argmax())} of the data (counting from 0) {fault}.",
                    "Use this model's own tokenizer, with padding on the right and truncation.",
                )

    def rows(self, x: NDArray[Any], lengths: Sequence[int]) -> NDArray[np.float32]:
        """Stored inputs as rows of the least of `lengths` that holds them all.

        A text that is longer than all of those is cut short.
        """
        self.require_fit(x, max(lengths))
        if is_text(x):
            ids = self.encoded([each.decode() for each in x.tolist()], max(lengths))
        else:
            ids = [row[row != PADDING] for row in x]
        longest = max(map(len, ids), default=0)
        rows = np.full((len(x), min(n for n in lengths if n >= longest)), PADDING, np.float32)
        for row, own in zip(rows, ids, strict=True):
            row[: len(own)] = own
        return rows

    def require_whole(self, x: NDArray[Any], most: int) -> None:
        """Refuse triggers that would be cut at `most` tokens, which a pipeline does not do."""
        texts = [each.decode() for each in x.tolist()] if is_text(x) else []
        if texts and self.encoded(texts, most) != self.encoded(texts, UNCUT):
            raise InputError(
                "trigger_too_long",
                f"A trigger would be read only in part, since the model takes {most} tokens.",
                "Use shorter triggers, such as those of `make_triggers`.",
            )

    def encoded(self, texts: list[str], most: int) -> list[Any]:
        """Each text's ids, with the special tokens that the tokenizer puts around it."""
        with refusing_tokenizer():
            ids = [each.ids for each in self.opened(most).encode_batch_fast(texts)]
        for text, own in zip(texts, ids, strict=True):
            if not (0 < len(own) <= most and max(own) < self.vocabulary):
                raise InputError(
                    "bad_tokenizer",
                    f"The tokenizer does not turn `{printable(text, 60)}` into ids that the model "
                    "takes.",
                    "Put the tokenizer that the model was trained with in its folder.",
                )
        return ids

    def opened(self, most: int) -> "Tokenizer":
        """The tokenizer, which cuts each text to `most` tokens."""
        if self.tokenizer is None:
            raise InputError(
                "no_tokenizer",
                "This needs the model's tokenizer, and its files have none.",
                "Save it in the model's folder with `tokenizer.save_pretrained`, and give that "
                "folder as the model. Data can also be given as `input_ids` and `attention_mask`.",
            )
        return _opened(self.tokenizer, most)


@lru_cache(maxsize=2)
def _opened(document: str, most: int) -> "Tokenizer":
    from tokenizers import Tokenizer

    with refusing_tokenizer():
        tokenizer = Tokenizer.from_str(document)
        direction = (tokenizer.truncation or {}).get("direction", "right")
        tokenizer.no_padding()
        tokenizer.enable_truncation(most, direction=direction)
    return tokenizer


@contextmanager
def refusing_tokenizer() -> Iterator[None]:
    """Refuse the tokenizer, whatever its library raises. A panic in Rust is no `Exception`."""
    try:
        yield
    except (InputError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        reason = printable(str(error).strip().partition("\n")[0])
        raise InputError(
            "bad_tokenizer",
            f"The model's tokenizer cannot be used ({reason}).",
            "Save it again with `tokenizer.save_pretrained`, which writes tokenizer.json.",
        ) from error
