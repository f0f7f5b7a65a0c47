"""A packing's settings, as they are written and as they are resolved."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from tokassets.base.findings import Entry
from tokassets.base.settings import Count, Marker, Positive, SettingError, Text, at_most
from tokassets.packings.methods import Method, Overlong
from tokassets.store.manifest import Record

MAX_SEQ_LEN = 2**24
MAX_PAD_MULTIPLE = 2**20
MAX_EPOCHS = 1000


class Packing(Entry):
    """A mixture cut or packed into blocks."""

    always_hashed = "method begin_block separator overlong max_documents pad_multiple shuffle seed"

    mixture: Text = Field(alias="from", description="This mixture is packed.")
    seq_len: Positive = Field(description="A block has this many tokens, markers included.")
    method: Method | None = Field(
        None,
        description="`concat` cuts documents at the edges of blocks, and `stratified` does so "
        "within each bucket. `whole` keeps them whole, and `single` gives each a "
        "block. The default is `concat`, or `whole` if there are chats.",
    )
    begin_block: Marker | None = Field(
        None, description="This marker starts each block. `whole` cannot have one."
    )
    separator: Marker | None = Field(
        None, description="`concat` and `stratified` put this marker between documents."
    )
    overlong: Overlong | None = Field(
        None,
        description="`whole` does this with a document longer than a block. By default it splits "
        "text, and asks about chats. `split` drops a chat, which is never split.",
    )
    max_documents: Positive | None = Field(
        None, description="`whole` puts at most this many documents in a block."
    )
    pad_multiple: Annotated[
        Positive, at_most(MAX_PAD_MULTIPLE, "the shortest document would take that many tokens")
    ] = Field(1, description="`whole` pads each document to a multiple of this many tokens.")
    epochs: Annotated[
        Positive, at_most(MAX_EPOCHS, "each is written out, while `open_dataset` gives any number")
    ] = Field(1, description="An export has this many epochs.")
    shuffle: bool = Field(True, description="Shuffle the blocks, anew in each epoch.")
    seed: Count | None = Field(
        None, description="Decides the order of the blocks. By default it is the mixture's seed."
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.seq_len > MAX_SEQ_LEN:
            raise SettingError(f"`seq_len` is at most {MAX_SEQ_LEN:,}", "seq_len")
        if self.seq_len == 1 and self.begin_block is not None:
            raise SettingError("`begin_block` would fill a block of 1; raise `seq_len`", "seq_len")
        if self.seq_len % self.pad_multiple:
            raise SettingError("`seq_len` must be a multiple of `pad_multiple`", "pad_multiple")
        return self


class ResolvedPacking(Record):
    """The settings that decide the blocks, with defaults applied and markers as ids."""

    seq_len: int
    method: Method
    begin_block: int | None
    separator: int | None
    overlong: Overlong | None
    max_documents: int | None
    pad_multiple: int
    shuffle: bool
    seed: int
    pad: int | None
