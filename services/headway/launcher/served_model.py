"""Whether a worker that started now would read the model that the running ones have."""

from contextlib import suppress
from pathlib import Path

from headway.common.errors import HeadwayError
from headway.common.model.fingerprint import tokenizer_digest
from headway.engine.settings import Compute
from headway.models.loading.source import ModelSource


class ServedModel:
    """Its methods may hash the weights, so they are for a thread."""

    def __init__(self, folder: Path, compute: Compute) -> None:
        self._folder = folder
        self._load_format = "dummy" if compute.device == "emulated" else compute.load_format
        self._served: dict[str, str] = {}

    def remember(self) -> None:
        with suppress(HeadwayError):  # A worker reports that.
            self._served = self._digests()

    def change(self) -> str:
        """What has changed since `remember`; empty if nothing has."""
        try:
            now = self._digests()
        except HeadwayError as error:
            return f"the model's files have changed since the server started: {error}"
        parts = " and ".join(part for part in self._served if now[part] != self._served[part])
        return parts and f"the {parts} in {self._folder} changed after the server started"

    def _digests(self) -> dict[str, str]:
        source = ModelSource(self._folder, self._load_format)
        return {
            "weights": source.tensors.pin(),
            "config.json": source.config.digest,
            "tokenizer": tokenizer_digest(self._folder),
        }
