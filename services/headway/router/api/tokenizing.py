"""Tokenising for a client. gRPC sends the results as they are, and HTTP as JSON."""

from collections import Counter
from collections.abc import Sequence

from headway.router.core import Router
from headway.router.requests.call import Call
from headway.router.requests.footprint import ID_BYTES, LISTED_ID_BYTES, of_request
from headway.router.requests.limits import at_most, check_ids
from headway.router.requests.prompt import MAX_UNCUT_TOKENS, make_prompt
from headway.v1.inference_pb2 import GenerateRequest
from headway.v1.tokenizer_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    TokenizeRequest,
    TokenizeResponse,
)


async def prompt_ids(router: Router, request: GenerateRequest, call: Call) -> Sequence[int]:
    """The prompt that `Router.generate` would send, even if it is longer than the context."""
    size = of_request(request)
    call.account.admit(size)

    def work() -> Sequence[int]:
        tools = router.vocabulary.dialect.plan_tools(request)
        return make_prompt(request, tools, router.vocabulary, router.context, must_fit=False).ids

    ids = await router.thread_pools.run(call.tenant.name, size, work)
    call.account.admit(LISTED_ID_BYTES * len(ids))
    return ids


async def tokenize(router: Router, asked: TokenizeRequest, call: Call) -> TokenizeResponse:
    request, vocabulary = asked.request, router.vocabulary
    if request.prompt or request.messages or request.prompt_token_ids:
        ids = await prompt_ids(router, request, call)
    else:  # A completion refuses an empty prompt, but it has tokens like any other.
        add = request.add_special_tokens or not request.HasField("add_special_tokens")
        ids = vocabulary.encode("", router.context, add_special_tokens=add)
    if asked.return_token_strs:
        await _admit_text(router, "the prompt", ids, call)
    response = TokenizeResponse(max_model_len=router.context)

    def fill() -> None:
        response.token_ids.extend(ids)
        if asked.return_token_strs:
            response.token_strs.extend(vocabulary.tokenizer.id_to_token(id) or "" for id in ids)

    await router.thread_pools.run(call.tenant.name, ID_BYTES * len(ids), fill)
    return response


async def detokenize(
    router: Router, asked: DetokenizeRequest, call: Call, field: str = "token_ids"
) -> DetokenizeResponse:
    """`field` is the client's name for the ids."""
    ids = asked.token_ids
    at_most(field, len(ids), max(router.context, MAX_UNCUT_TOKENS), "entries")
    call.account.admit(LISTED_ID_BYTES * len(ids))
    size = await _admit_text(router, field, ids, call)

    def decode() -> DetokenizeResponse:
        text = router.vocabulary.tokenizer.decode(list(ids), skip_special_tokens=False)
        return DetokenizeResponse(text=text)

    return await router.thread_pools.run(call.tenant.name, size, decode)


async def _admit_text(router: Router, field: str, ids: Sequence[int], call: Call) -> int:
    """Charges for the tokens' text before it exists: one id can stand for hundreds of bytes."""

    def measure() -> int:
        counts = Counter(ids)
        check_ids(field, counts, router.vocabulary)
        spell = router.vocabulary.tokenizer.id_to_token
        return sum(len((spell(id) or "").encode()) * count for id, count in counts.items())

    size = await router.thread_pools.run(call.tenant.name, ID_BYTES * len(ids), measure)
    call.account.admit(size)
    return size
