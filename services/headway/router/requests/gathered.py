"""A completion's responses, kept until they can be sent as one."""

from headway.router.memory import Account
from headway.v1.inference_pb2 import GenerateResponse


class Gathered:
    """They are kept serialised, since objects take several times the memory, and are charged to
    the call."""

    def __init__(self, account: Account) -> None:
        self.account = account
        self._text = bytearray()
        self._reasoning = bytearray()
        self._rest = bytearray()  # Messages that are concatenated parse as their merger.
        self.size = 0

    def add(self, response: GenerateResponse) -> None:
        """Takes the text out of the response, since a merger would keep only the last piece."""
        self._text += response.text.encode()
        self._reasoning += response.reasoning.encode()
        for name in ("text", "reasoning", "request_id", "system_fingerprint"):
            response.ClearField(name)
        self._rest += response.SerializeToString()
        size = len(self._text) + len(self._reasoning) + len(self._rest)
        self.account.buffer(size - self.size)
        self.size = size

    def whole(self) -> GenerateResponse:
        whole = GenerateResponse.FromString(bytes(self._rest))
        whole.text = self._text.decode()
        whole.reasoning = self._reasoning.decode()
        return whole

    def clear(self) -> None:
        self.account.release(self.size)
        self.size = 0
        for data in (self._text, self._reasoning, self._rest):
            data.clear()
