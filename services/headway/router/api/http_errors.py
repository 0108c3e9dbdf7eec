"""Errors, as OpenAI's and Anthropic's clients expect them."""

from typing import Any

from grpc import StatusCode
from starlette.responses import JSONResponse

from headway.common.errors import RequestError
from headway.router.memory import TOO_LARGE

RETRY_SECONDS = 1

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: (400, None),
    StatusCode.UNAUTHENTICATED: (401, "invalid_api_key"),
    StatusCode.PERMISSION_DENIED: (403, "permission_denied"),
    StatusCode.ABORTED: (422, "request_aborted"),  # Not a 5xx, which clients would send again.
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    StatusCode.UNAVAILABLE: (503, "service_unavailable"),
}
_CODES = {status: code for code, (status, _) in _STATUSES.items()}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(RequestError):
    """An error with an HTTP status of its own. Its message is logged, so it quotes no prompt."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(_CODES.get(status, StatusCode.INVALID_ARGUMENT), message, code)
        self.status = status
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        kind = "server_error" if status >= 500 else kind
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param or None, "code": code}
        }

    @staticmethod
    def of(error: RequestError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        status, code = _STATUSES.get(error.code, (500, None))
        if error.reason == TOO_LARGE:
            status = 413
        return ApiError(status, error.message, error.reason or code)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Retry-After": str(RETRY_SECONDS)} if self.status in (429, 503) else {}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return headers

    @property
    def anthropic_body(self) -> dict[str, Any]:
        other = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, other)
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def error_response(error: RequestError, path: str) -> JSONResponse:
    refusal = ApiError.of(error)
    body = refusal.anthropic_body if path.startswith("/v1/messages") else refusal.body
    return JSONResponse(body, refusal.status, refusal.headers)
