"""Requests whose output must follow a grammar."""

from collections.abc import Callable

from headway.scheduler.policy.request import Request
from headway.v1.scheduler_pb2 import Submission
from headway.v1.worker_pb2 import CommandRequest, CompileGrammar

SMALL_BYTES = 1 << 20  # The limits on requests bound the memory of grammars up to this size.
LARGE_GRAMMARS_BYTES = 512 << 20  # For all the larger ones that the worker holds.


class Grammars:
    """A request joins the queue only once the worker has compiled its grammar, so that no step
    waits for that. Each request has a copy of its own, so large grammars take turns for memory."""

    def __init__(self, command: Callable[[CommandRequest], None]) -> None:
        self._command = command
        self._waiting: dict[int, tuple[CompileGrammar, int]] = {}  # For so many bytes, in order.
        self.held: dict[int, int] = {}  # By the worker: each request's share of that memory.
        self.pending: dict[int, Request] = {}  # Those that are waiting or being compiled.

    @property
    def backlog(self) -> int:
        return sum(one.remaining for one in self.pending.values() if not one.is_taken_over)

    def compile(self, request: Request, submission: Submission) -> None:
        self.pending[request.id] = request
        output = submission.resumed.output_token_ids
        order = CompileGrammar(id=request.id, grammar=submission.grammar, output_token_ids=output)
        if submission.grammar_bytes <= SMALL_BYTES:
            self._send(order, share=0)
        else:
            size = min(submission.grammar_bytes, LARGE_GRAMMARS_BYTES)
            self._waiting[request.id] = (order, size)
            self._send_waiting()

    def drop(self, request_id: int) -> None:
        self.pending.pop(request_id, None)
        self._waiting.pop(request_id, None)
        if self.held.pop(request_id, None) is not None:
            self._command(CommandRequest(drop_grammar=request_id))
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting:
            order, size = next(iter(self._waiting.values()))
            if sum(self.held.values()) + size > LARGE_GRAMMARS_BYTES:
                return
            del self._waiting[order.id]
            self._send(order, share=size)

    def _send(self, order: CompileGrammar, share: int) -> None:
        self.held[order.id] = share
        self._command(CommandRequest(compile_grammar=order))
