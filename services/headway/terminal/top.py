"""`headway top`: a live view of a router's metrics."""

import sys
import time
from collections import deque
from contextlib import suppress
from functools import lru_cache

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from headway.common.errors import HeadwayError, printable
from headway.router.metrics import TTFT_PARTS
from headway.terminal.scrape import Change, Page, Scraper
from headway.terminal.settings import Watching

MAX_ROUTERS = 16
_PART_NAMES = ("router", "step in flight", "room", "prefill")


def top(watching: Watching) -> None:
    scraper, console = Scraper(watching.url, watching.ca_file), Console()
    first = scraper.scrape()
    if watching.once or not sys.stdout.isatty():
        console.print(render(watching.url, Change(Page(0, {}), first), "since the start"))
        return

    @lru_cache(MAX_ROUTERS)
    def pages_of(router_start: float) -> deque[Page]:
        """One address may lead to several routers, and a page compares only with its own's."""
        return deque()

    view: RenderableType = Text("")
    with (
        Live(console=console, screen=True, auto_refresh=False) as live,
        suppress(KeyboardInterrupt),
    ):
        while True:
            try:
                page = scraper.scrape()
                pages = pages_of(page.value("router_start_time_seconds"))
                pages.append(page)
                while len(pages) > 2 and pages[-1].at - pages[1].at >= watching.window:
                    pages.popleft()
                span = f"last {pages[-1].at - pages[0].at:.0f} s"
                live.update(view := render(watching.url, Change(pages[0], pages[-1]), span))
            except HeadwayError as error:
                live.update(Group(Text(f"{error}; trying again", "bold red"), view))
            live.refresh()
            time.sleep(watching.interval)


def render(url: str, change: Change, span: str) -> RenderableType:
    now = change.after
    outcomes = {
        dict(labels)["outcome"]: change.gain("requests_total", labels)
        for labels in now.labels("requests_total")
    }
    ended = ", ".join(f"{count:.0f} {name}" for name, count in outcomes.items() if count)
    firsts = change.gain("time_to_first_token_seconds_count")
    parts = [
        f"{name} {_seconds(change.gain('ttft_part_seconds_sum', (('part', part),)) / firsts)}"
        for part, name in zip(TTFT_PARTS, _PART_NAMES, strict=True)
        if firsts
    ]
    lines = Table.grid(padding=(0, 2))
    lines.add_column(style="bold", no_wrap=True)
    running, waiting = now.value("requests_running"), now.value("requests_waiting")
    load = (
        f"{running:.0f} running, {waiting:.0f} waiting, {change.gain('replays_total'):.0f} replays"
    )
    for name, text in (
        ("Headway", f"{url}, {span}"),
        ("Requests", f"{load}; ended: {ended or 'none'}"),
        ("Groups", _groups(now)),
        ("TTFT", _percentiles(change, "time_to_first_token_seconds")),
        (" mean parts", ", ".join(parts) or "-"),
        ("Token gap", _percentiles(change, "inter_token_latency_seconds")),
    ):
        lines.add_row(name, Text(text))
    return Group(lines, Text(""), _ranks(change))


def _groups(now: Page) -> str:
    sizes = []
    for labels in sorted(now.labels("group_ranks")):
        ranks, whole = now.value("group_ranks", labels), now.value("group_configured_ranks", labels)
        state = "" if ranks >= whole else " (SHRUNKEN)" if ranks else " (STOPPED)"
        sizes.append(f"{printable(dict(labels)['group'])}: {ranks:.0f} of {whole:.0f} ranks{state}")
    return ", ".join(sizes) or "-"


def _ranks(change: Change) -> Table:
    now = change.after
    table = Table(box=None, header_style="bold", pad_edge=False)
    for name in ("Group", "Rank", "Role", "State"):
        table.add_column(name)
    for name in ("Queue", "Run", "Batch", "Empty", "Hits", "KV use"):
        table.add_column(name, justify="right", no_wrap=True)
    ranks = [dict(labels) for labels in now.labels("rank_info")]
    for rank in sorted(ranks, key=lambda rank: (rank["group"], int(rank["rank"]))):
        own = (("group", rank["group"]), ("rank", rank["rank"]))
        steps, empty, tokens, hits, computed = (
            change.gain(f"{name}_total", own)
            for name in (
                "steps",
                "empty_steps",
                "step_tokens",
                "prefix_cache_hit_tokens",
                "prefill_tokens",
            )
        )
        used = now.value("kv_blocks_in_use", own) / max(1, now.value("kv_blocks", own))
        table.add_row(
            *(Text(printable(rank[name])) for name in ("group", "rank", "role")),
            Text("ready", "green") if now.value("rank_ready", own) else Text("down", "bold red"),
            f"{now.value('rank_requests_waiting', own):.0f}",
            f"{now.value('rank_requests_running', own):.0f}",
            f"{tokens / (steps - empty):.1f}" if steps > empty else "-",
            f"{empty / steps:.0%}" if steps else "-",
            f"{hits / (hits + computed):.0%}" if hits + computed else "-",
            Text(f"{'█' * round(10 * used):░<10} {used:>4.0%}", "red" if used > 0.9 else ""),
        )
    return table


def _percentiles(change: Change, name: str) -> str:
    if not change.gain(f"{name}_count"):
        return "-"
    return "  ".join(f"p{p} {_seconds(change.quantile(name, p / 100))}" for p in (50, 90, 99))


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.{int(seconds < 0.01)}f} ms"
