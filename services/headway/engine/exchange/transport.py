"""What the engine asks of a way to carry tokens between ranks."""

from typing import Protocol

from headway.engine.exchange.channels import PeerChannels
from headway.engine.step import Step
from headway.models.exchange import Exchange


class Transport(Protocol):
    def begin(self, step: Step, channels: PeerChannels) -> Exchange:
        """The exchange for this step."""

    def end(self) -> None:
        """It follows `begin`, even if the step fails."""
