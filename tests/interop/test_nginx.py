"""nginx, with its default timeouts, in front of a router."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.cluster import HTTP, wait_until

pytestmark = pytest.mark.interop

WAIT_SECONDS = 70  # nginx gives up on a server that sends nothing for 60.
HELLO = [{"role": "user", "content": "Hi"}]


def start_nginx(cluster, folder, upstream):
    address = cluster.address()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = " ".join(f"{kind}_temp_path {folder};" for kind in kinds)
    server = f"server {{ listen {address}; location / {{ proxy_pass {upstream}; }} }}"
    (config := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/nginx.pid; events {{}}\n"
        f"http {{ access_log off; {paths} {server} }}\n"
    )
    nginx = cluster.run("nginx", "nginx", "-e", "stderr", "-c", config)
    wait_until(lambda: (folder / "nginx.pid").exists() or nginx.process.poll())
    assert HTTP.get(f"http://{address}/ready").text == "ready\n"
    return f"http://{address}"


def test_streams_that_wait_longer_than_nginx_would_reach_each_sdk(cluster, tiny_model, tmp_path):
    front = cluster.serve(tiny_model, "--served-model-name", "m", "--liveness-seconds", 600)
    url = start_nginx(cluster, tmp_path, front.wait_ready().url)
    access = {"api_key": "unused", "max_retries": 0}
    gpt = openai.OpenAI(base_url=f"{url}/v1", **access)
    claude = anthropic.Anthropic(base_url=url, **access)
    options = {"model": "m", "extra_body": {"logit_bias": {"97": 100}}}

    def chat():
        with gpt.chat.completions.stream(messages=HELLO, max_tokens=3, **options) as stream:
            return "".join(event.delta for event in stream if event.type == "content.delta")

    def responses():
        with gpt.responses.stream(input="Hi", max_output_tokens=3, **options) as stream:
            return "".join(one.delta for one in stream if one.type == "response.output_text.delta")

    def messages():
        with claude.messages.stream(messages=HELLO, max_tokens=3, **options) as stream:
            return stream.get_final_text()

    [worker] = front.service.children("headway worker")
    with ThreadPoolExecutor(3) as pool:
        worker.suspend()
        try:
            streams = [pool.submit(call) for call in (chat, responses, messages)]
            time.sleep(WAIT_SECONDS)
            assert [stream.result() for stream in streams if stream.done()] == []
        finally:
            worker.resume()
        assert [stream.result() for stream in streams] == ["aaa"] * 3
