"""A command that is given the router's other port says which one it wants."""

import pytest

from headway import cli
from headway.common.errors import HeadwayError
from tests.support import certificates
from tests.support.cluster import wait_until

GRPC, HTTP = "--address wants the router's gRPC port", "--url wants the HTTP port"


@pytest.fixture(scope="module", params=["http", "https"])
def router(request, shared_cluster, tiny_model, tmp_path_factory):
    """Its scheme, its two addresses, and the flags that trust it."""
    paths = certificates.issue(tmp_path_factory.mktemp("tls") / "public", "127.0.0.1")
    secure = request.param == "https"
    front = shared_cluster.router(tiny_model, [1], *paths.public * secure)
    wait_until(lambda: "gRPC on" in front.service.output)
    http = front.url.removeprefix("http://")
    return request.param, front.address, http, ["--ca-file", paths.ca] * secure


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("generate hi --address {scheme}://{http}", GRPC),
        ("generate hi --address {http}/v1", GRPC),
        ("generate hi --address {http}", GRPC),
        ("chat --address {scheme}://{grpc}", GRPC),
        ("bench --address {scheme}://{http}", GRPC),
        ("bench --address {http}", GRPC),
        ("bench --url {scheme}://{grpc}", HTTP),
        ("bench --url {scheme}://{grpc} --served-model tiny", HTTP),
        ("top --once --url {scheme}://{grpc}", HTTP),
    ],
)
def test_it_says_which_port_it_wants(router, monkeypatch, line, wanted):
    monkeypatch.setattr("signal.signal", lambda *_: None)  # They would outlast the command.
    scheme, grpc, http, trust = router
    words = line.format(scheme=scheme, grpc=grpc, http=http).split()
    with pytest.raises(HeadwayError, match=wanted):
        cli.app([*words, *trust], standalone_mode=False)
