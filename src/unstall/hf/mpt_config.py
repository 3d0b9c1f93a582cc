"""MPT's own code kept its attention options in a dict, and its model cards set them as items."""

from typing import Any

from transformers.models.mpt.configuration_mpt import MptAttentionConfig


class AttentionOptions(MptAttentionConfig):
    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value
