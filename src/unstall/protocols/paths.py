"""The body that each path takes, of those that generate."""

from unstall.protocols import chat, completions, messages, responses
from unstall.protocols.reply import GenerateBody

GENERATING: dict[str, type[GenerateBody]] = {
    "/v1/chat/completions": chat.ChatBody,
    "/v1/completions": completions.TextBody,
    "/v1/responses": responses.ResponsesBody,
    "/v1/messages": messages.MessagesBody,
}
