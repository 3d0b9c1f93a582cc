"""Makes a model say a given text, as far as its grammar lets it."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from unstall.api.forcing import only
from unstall.model import runtime_of


class _Script:
    def __init__(self, text, request, prompter):
        self._request, self._rows, self._tokenizer = request, prompter.vocabulary, prompter.tokenizer
        self._text = text.encode()

    def mask(self, tokens, drafts):
        request, spelling = self._request, self._tokenizer.token_bytes
        mask = request.rule.mask(tokens, drafts) if request.rule else None
        said = b"".join(map(spelling, tokens[len(request.prompt) :] + drafts))
        if not self._text.startswith(said):
            return mask
        rest = self._text[len(said) :]
        usual = self._tokenizer.encode_continuation(rest.decode(errors="ignore"))[:1]
        fitting = [token for token in [*usual, *range(self._rows)] if rest.startswith(spelling(token) or b"\xff")]
        wanted = fitting if rest else sorted(request.end_tokens)
        allowed = [token for token in wanted if mask is None or mask[token // 32] >> token % 32 & 1]
        return only(allowed[0], self._rows) if allowed else mask


@contextmanager
def saying(model, text):
    """Each sequence says `text` and ends. From where its rule forbids that, the model is left to itself."""
    runtime = runtime_of(model)
    submit = runtime.engine.submit

    def scripted(call, request, *others):
        return submit(call, replace(request, rule=_Script(text, request, runtime.prompter)), *others)

    with mock.patch.object(runtime.engine, "submit", scripted):
        yield
