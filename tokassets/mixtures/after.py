"""The setting `after`: what was trained on before a mixture."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from tokassets.base.settings import Count, Positive, SettingError, Settings, Text


class After(Settings):
    """What was trained on before this mixture. A name alone stands for all of that mixture."""

    build: Text = Field(
        description="Training read this mixture, or this built key such as `megatron/train@run1`."
    )
    rows: Count | None = Field(None, description="This many rows of `build` were read, in order.")
    step: Count | None = Field(None, description="Megatron took this many steps on `build`.")
    global_batch: Positive | None = Field(
        None, description="Each of Megatron's steps had this many samples."
    )
    samples: Count | None = Field(
        None,
        description="Megatron consumed this many samples. After a ramp-up, give it in place of "
        "`step` and `global_batch`.",
    )
    cache: Text | None = Field(
        None, description="This folder was Megatron's --data-cache-path. It is needed once."
    )
    partly_read: Literal["continue", "skip"] = Field(
        "continue", description="`skip` leaves out the unread parts of a document that was begun."
    )

    @property
    def sample_count(self) -> int | None:
        return self.samples if self.step is None else self.step * (self.global_batch or 0)

    @model_validator(mode="before")
    @classmethod
    def _from_a_name(cls, value: Any) -> Any:
        return {"build": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_one_form(self) -> Self:
        if len(forms := self.given("rows", "step", "samples")) > 1:
            raise SettingError(f"give either `{forms[0]}` or `{forms[1]}`", forms[1])
        if len(halves := self.given("step", "global_batch")) == 1:
            raise SettingError("give both `step` and `global_batch`, or `samples`", halves[0])
        if self.sample_count is not None and not self.cache:
            raise SettingError(
                f"`{forms[0]}` needs `cache`; without Megatron, give `rows`", forms[0]
            )
        if self.cache and self.sample_count is None:
            raise SettingError("`cache` needs `step` and `global_batch`, or `samples`", "cache")
        return self
