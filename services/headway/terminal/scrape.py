"""Reads a router's /metrics, and works out what changed between two readings."""

import math
import ssl
import time
import urllib.request
from http.client import HTTPException
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from headway.common.errors import HeadwayError, first_line
from headway.common.network import tls
from headway.terminal.addresses import http_hint

SCRAPE_SECONDS = 5
MAX_PAGE_BYTES = 32 << 20

Labels = tuple[tuple[str, str], ...]  # Sorted.


class Page(NamedTuple):
    at: float
    series: dict[str, dict[Labels, float]]  # By name, without the prefix headway_.

    def labels(self, name: str) -> list[Labels]:
        return list(self.series.get(name, {}))

    def value(self, name: str, labels: Labels = ()) -> float:
        return self.series.get(name, {}).get(labels, 0.0)


class Change(NamedTuple):
    before: Page
    after: Page

    def gain(self, name: str, labels: Labels = ()) -> float:
        """A counter that fell belongs to a process that has started again."""
        before, after = self.before.value(name, labels), self.after.value(name, labels)
        return after - before if after >= before else after

    def quantile(self, name: str, fraction: float) -> float:
        """Interpolates within a bucket, as Prometheus does. The histogram must have gained."""
        bucket = f"{name}_bucket"
        wanted = fraction * self.gain(f"{name}_count")
        low = 0.0
        below = 0.0
        for high, count in sorted(
            (float(dict(labels)["le"]), self.gain(bucket, labels))
            for labels in self.after.labels(bucket)
        ):
            if count >= wanted and math.isfinite(high):
                return low + (high - low) * (wanted - below) / (count - below)
            low = high if math.isfinite(high) else low
            below = count
        return low


class Scraper:
    def __init__(self, url: str, ca_file: str | None) -> None:
        url = url.rstrip("/").removesuffix("/metrics").removesuffix("/v1")
        self._url = f"{url if url.startswith(('http://', 'https://')) else f'http://{url}'}/metrics"
        trusted = tls.read_authorities("--ca-file", ca_file).decode() if ca_file else None
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}),
            urllib.request.HTTPSHandler(context=ssl.create_default_context(cadata=trusted)),
        )

    def scrape(self) -> Page:
        page = Page(time.monotonic(), {})
        try:
            with self._opener.open(self._url, timeout=SCRAPE_SECONDS) as response:
                text = response.read(MAX_PAGE_BYTES).decode()
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    series = page.series.setdefault(sample.name.removeprefix("headway_"), {})
                    series[tuple(sorted(sample.labels.items()))] = sample.value
        except (OSError, ValueError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            cause = http_hint(repr(reason)) or first_line(reason)
            raise HeadwayError(f"cannot read {self._url}: {cause}") from None
        if "requests_waiting" not in page.series:
            raise HeadwayError(f"{self._url} is not a Headway router's")
        return page
