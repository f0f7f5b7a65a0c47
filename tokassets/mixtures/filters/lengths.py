"""`min_tokens` and `max_tokens`, of a mixture or of a bucket."""

from dataclasses import dataclass
from typing import Self

from tokassets.mixtures.candidates import Candidates, Flags
from tokassets.mixtures.filters.base import DocumentFilter
from tokassets.mixtures.settings import Bucket, Mixture, in_bucket


@dataclass(frozen=True)
class LengthBound(DocumentFilter):
    setting = "min_tokens"  # and `max_tokens`

    is_upper: bool = False

    @classmethod
    def of(cls, mixture: Mixture) -> list[Self]:
        bounds = []
        owners: dict[str | None, Bucket | Mixture] = {None: mixture, **mixture.strata}  # type: ignore[dict-item]
        for bucket, owner in owners.items():
            if owner.min_tokens > 1:
                bounds.append(cls(owner.min_tokens, bucket))
            if owner.max_tokens:
                bounds.append(cls(owner.max_tokens, bucket, is_upper=True))
        return bounds

    @property
    def reason(self) -> str:
        return in_bucket(self.bucket, "too_long" if self.is_upper else "too_short")

    @property
    def asked_by(self) -> str:
        return in_bucket(self.bucket, "max_tokens" if self.is_upper else "min_tokens")

    def rejects(self, documents: Candidates) -> Flags:
        bound: int = self.value
        return (
            documents.bounded_lengths > bound
            if self.is_upper
            else documents.bounded_lengths < bound
        )
