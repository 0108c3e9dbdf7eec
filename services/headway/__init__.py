"""Headway serves Mixture-of-Experts language models as a mesh of gRPC services."""

from headway.client import AsyncClient, Client
from headway.common.errors import RequestError

__all__ = ["AsyncClient", "Client", "RequestError"]
