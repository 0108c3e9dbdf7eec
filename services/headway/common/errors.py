"""The two kinds of expected failure."""

from grpc import StatusCode


class HeadwayError(Exception):
    """A command cannot go on. The message is one line for the user, shown without a traceback."""


class RequestError(Exception):
    """One request failed, with a gRPC status code and a message that names the cause."""

    def __init__(self, code: StatusCode, message: str, reason: str | None = None) -> None:
        super().__init__(code, message)
        self.reason = reason  # For programs, in OpenAI's words: "context_length_exceeded".
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(message: str) -> RequestError:
    return RequestError(StatusCode.INVALID_ARGUMENT, message)


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def printable(text: str) -> str:
    """Somebody else's text, on one line and without what a terminal would obey."""
    return "".join(each if each.isprintable() else "?" for each in " ".join(text.split()))
