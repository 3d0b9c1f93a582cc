"""/tokenize and /detokenize, in vLLM's shapes and in llama.cpp's. Each reply has the keys of both."""

from typing import Any, ClassVar

from pydantic import Field

from unstall.api.prompts import Prompter
from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.protocols.body import Items
from unstall.protocols.chat import Messages
from unstall.protocols.errors import HttpError
from unstall.protocols.job import Ask, prompt_ids
from unstall.protocols.logprobs import token_label
from unstall.protocols.reply import InquiryBody
from unstall.text import Tokenizer


class TokenizeBody(InquiryBody):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"parse_special": (True,), "chat_template": ()}

    # vLLM's
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    messages: Messages | None = None
    tools: Any = Field(default_factory=list)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # llama.cpp's
    content: str | None = None
    add_special: bool = False
    with_pieces: bool = False

    def answer(self, prompter: Prompter) -> dict[str, Any]:
        tokenizer = prompter.need_tokenizer("text")
        ids = self._ids(prompter, tokenizer)
        answer: dict[str, Any] = {"count": len(ids), "max_model_len": prompter.context, "tokens": iter(ids)}
        if self.with_pieces:
            answer["tokens"] = ({"id": token, "piece": _piece(tokenizer, token)} for token in ids)
        if self.return_token_strs:
            answer["token_strs"] = (token_label(tokenizer, token) for token in ids)
        return answer

    def _ids(self, prompter: Prompter, tokenizer: Tokenizer) -> list[int]:
        match self.prompt, self.content, self.messages:
            case str(text), None, None:
                return tokenizer.encode(text) if self.add_special_tokens else tokenizer.encode_bare(text)
            case None, str(text), None:
                return tokenizer.encode(text) if self.add_special else tokenizer.encode_bare(text)
            case None, None, list(messages):
                settings = self.model_dump(
                    include={"add_generation_prompt", "continue_final_message"}, exclude_none=True
                )
                options = {"tools": self.tools, "chat_template_kwargs": settings | self.chat_template_kwargs}
                chat = [message.for_template() for message in messages]
                return prompt_ids(Ask([chat], options, {"prompt": "messages"}), prompter)
        raise HttpError(400, "Give one of prompt, content and messages.", "prompt")


class DetokenizeBody(InquiryBody):
    tokens: Items[int]

    def answer(self, prompter: Prompter) -> dict[str, Any]:
        """Special tokens are spelt out, as both engines do."""
        tokenizer = prompter.need_tokenizer("text")
        try:
            ids = checks.token_ids("tokens", self.tokens, prompter.vocabulary)
        except ArgumentError as error:
            raise HttpError(400, str(error), "tokens") from None
        data = b"".join(tokenizer.token_bytes(token) for token in ids)
        text = (data.removeprefix(b" ") if tokenizer.pads_with_space else data).decode(errors="replace")
        return {"prompt": text, "content": text}


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    data = tokenizer.token_bytes(token)
    try:
        return data.decode()
    except UnicodeDecodeError:  # part of a character
        return list(data)
