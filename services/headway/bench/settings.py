from dataclasses import dataclass
from typing import Literal

from headway.client import DEFAULT_ADDRESS
from headway.common.options import option

MAX_REQUESTS = 1_000_000  # Of one run.
MAX_TOKENS = 1 << 20  # Of one prompt or output.
MAX_RUN_TOKENS = 100_000_000  # Of all a run's prompts, which are held in memory: 8 bytes each.
MAX_TOKEN_ID = 2**31 - 1
MAX_SECONDS = 86_400


@dataclass(frozen=True)
class Traffic:
    """Which requests arrive, and when. Equal settings give equal requests."""

    workload: Literal["poisson", "burst", "chat", "trace"] | None = option(
        None, "How requests arrive. Default: trace if --trace is given, else poisson."
    )
    rate: str | None = option(
        None,
        "Requests a second. Several make a sweep. Default: 0.2, or a trace's own.",
        metavar="R,R,...",
    )
    requests: int = option(24, "Requests at each rate, except in a trace.", min=1, max=MAX_REQUESTS)
    prompt_tokens: str = option(
        "16,32,32,64,64,256", "Lengths to draw a prompt's from.", metavar="N,N,..."
    )
    output_tokens: str = option("24", "Lengths to draw an output's from.", metavar="N,N,...")
    burst_size: int = option(8, "burst: requests that arrive together.", min=1, max=MAX_REQUESTS)
    turns: int = option(4, "chat: requests of one conversation.", min=1, max=1000)
    think_seconds: float = option(
        2.0, "chat: the mean pause between an answer and the next turn.", min=0, max=3600
    )
    system_tokens: int = option(
        64, "chat: tokens that all conversations begin with.", min=0, max=MAX_TOKENS
    )
    trace: str | None = option(None, "trace: a JSON Lines file of requests.", metavar="FILE")
    token_ids: str = option(
        "1000-29999", "The ids that random prompts are made of.", metavar="FIRST-LAST"
    )
    text_prompts: bool = option(False, "Make prompts of words, for a server that refuses ids.")
    seed: int = option(0, "Another seed gives other arrivals and prompts.")


@dataclass(frozen=True)
class Reporting:
    """What counts as fast enough, and where the results go."""

    ttft_objective: float = option(
        5.0, "Seconds to the first token that a request may take.", min=0, max=MAX_SECONDS
    )
    ttft_percentile: float = option(
        90.0, "The percentage of requests that must meet the objective.", min=1, max=100
    )
    json: str | None = option(None, "Write the figures and raw samples here.", metavar="FILE")
    plot: str | None = option(None, "Draw a plot here: .png, .svg or .pdf.", metavar="FILE")


@dataclass(frozen=True)
class Target:
    """Which server to load."""

    address: str | None = option(
        None, f"A Headway router's gRPC port. Default: {DEFAULT_ADDRESS}.", metavar="HOST:PORT"
    )
    url: str | None = option(None, "An OpenAI-compatible server, in place of --address.")
    served_model: str | None = option(
        None, "The model to ask --url for. Default: the first it lists.", metavar="NAME"
    )
    api_key_variable: str | None = option(
        None,
        "The environment variable that holds the API key. "
        "Default: HEADWAY_API_KEY for --address, and no key for --url.",
        metavar="NAME",
    )
    tls: bool = option(False, "Use TLS to --address, and trust the usual authorities.")
    ca_file: str | None = option(None, "Use TLS, and trust these certificates.", metavar="FILE")
    timeout: float = option(
        600.0, "Seconds after which a request has failed.", min=0.001, max=MAX_SECONDS
    )
    label: str | None = option(None, "The server's name in the results. Default: its address.")
