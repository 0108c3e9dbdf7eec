"""`headway generate` and `headway chat`."""

import importlib
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from rich.console import Console

from headway.client import Client, Prompt
from headway.common.errors import HeadwayError, RequestError
from headway.terminal.addresses import grpc_hint, refuse_url
from headway.terminal.settings import Calling
from headway.v1.common_pb2 import FINISH_REASON_LENGTH
from headway.v1.inference_pb2 import GenerateResponse

# A model can write escape sequences, and a terminal would obey them.
_HARMLESS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def generate(calling: Calling, prompt: Prompt, max_tokens: int) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly under `| head`.
    with _client(calling) as client:
        *_, last = _show(client, calling, prompt, max_tokens)
    if sys.stdout.isatty():
        print()
        if last.finish_reason == FINISH_REASON_LENGTH:
            print(f"[stopped at --max-tokens {max_tokens}]", file=sys.stderr)


def chat(calling: Calling, system: str | None, max_tokens: int | None) -> None:
    notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True, style="dim")
    start = [{"role": "system", "content": system}] if system else []
    messages = start
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` editing and history.
        notes.print("Ctrl-C stops an answer, /new starts afresh, and Ctrl-D leaves.")
    with _client(calling) as client:
        for line in _lines("\n> " if interactive else ""):
            if line == "/new":
                messages = start
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                answer, note = _answer(client, calling, asked, max_tokens)
            except HeadwayError as error:
                if not interactive:
                    raise
                notes.print(f"{error}", style="not dim red")
                continue
            messages = [*asked, {"role": "assistant", "content": answer}]
            print(flush=True)
            notes.print(f"[{note}]")


def _lines(prompt: str) -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while (line := input(prompt).strip()) not in ("/quit", "/exit"):
            if line:
                yield line


def _answer(
    client: Client, calling: Calling, prompt: Prompt, max_tokens: int | None
) -> tuple[str, str]:
    """Streams one answer. Returns it, and its speed as seen from here."""
    sent = time.perf_counter()
    text = ""
    times = list[float]()
    last = GenerateResponse()
    with suppress(KeyboardInterrupt):
        for last in _show(client, calling, prompt, max_tokens):
            text += last.text
            times += [time.perf_counter()] * len(last.token_ids)
    facts = [f"TTFT {times[0] - sent:.2f} s", f"{len(times)} tokens"] if times else []
    if times and times[-1] > times[0]:
        facts.append(f"{(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s")
    if last.finish_reason:
        facts.append(
            f"{last.usage.cached_tokens} of {last.usage.prompt_tokens} prompt tokens cached"
        )
    if last.finish_reason in (0, FINISH_REASON_LENGTH):
        facts.append("cut short" if last.finish_reason else "stopped")
    return text, ", ".join(facts)


def _client(calling: Calling) -> Client:
    return Client(refuse_url(calling.address), tls=calling.tls, ca_file=calling.ca_file)


def _show(
    client: Client, calling: Calling, prompt: Prompt, max_tokens: int | None
) -> Iterator[GenerateResponse]:
    stream = client.generate(
        prompt, max_tokens=max_tokens, temperature=calling.temperature, seed=calling.seed
    )
    try:
        with closing(stream):
            for response in stream:
                text = response.text.translate(_HARMLESS) if sys.stdout.isatty() else response.text
                print(text, end="", flush=True)
                yield response
    except RequestError as error:
        raise HeadwayError(_explain(error, calling.address)) from None
    except (ValueError, OverflowError) as error:
        raise HeadwayError(f"cannot send this request: {error}") from None


def _explain(error: RequestError, address: str) -> str:
    message = error.message.lower()
    if "errors resolving" in message or "connection refused" in message:
        return f"nothing answers at {address}: is `headway serve` running?"
    if hint := grpc_hint(error.message):
        return f"cannot connect to {address}: {hint}"
    if "failed to connect" in message:
        cause = error.message.rpartition("last error: ")[2]
        return f"cannot connect to {address}; check --tls and --ca-file: {cause}"
    return str(error)
