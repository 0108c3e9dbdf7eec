"""Fields that every API takes, whether its makers define them or not: the sampling parameters, and
vLLM's extra fields, which its users' tools send to whichever route they are pointed at."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, create_model

from headway.common import sampling
from headway.router.api.bodies import Body, Int32, Int64, JsonObject, Texts, TokenIds
from headway.v1.inference_pb2 import GenerateRequest

TokenKey = Annotated[str, Field(pattern=r"^-?[0-9]{1,9}$")]
Biases = Annotated[dict[TokenKey, float], Field(fail_fast=True, max_length=1024)]

_RANGED: dict[str, Any] = {
    name: (Int64 | None if name in sampling.INTEGERS else float | None, None)
    for name in sampling.RANGES
}
if TYPE_CHECKING:  # mypy cannot follow a class that is made at run time.
    _RangedBody = Body
else:
    _RangedBody = create_model("RangedBody", __base__=Body, **_RANGED)


class ExtrasBody(_RangedBody):
    """Each has the meaning of GenerateRequest's field of the same name."""

    model: str | None = None
    seed: Int64 | None = None
    logit_bias: Biases | None = None
    stop: str | Texts | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    priority: Int32 | None = None
    cache_salt: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    min_tokens: Int32 | None = None
    thinking_token_budget: Int32 | None = None
    bad_words: Texts | None = None
    truncate_prompt_tokens: Int32 | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    # These would change the result, and are not supported.
    allowed_token_ids: None = None
    ec_transfer_params: None = None
    guided_whitespace_pattern: None = None
    kv_transfer_params: None = None
    logits_processors: None = None
    logprob_token_ids: None = None
    prompt_embeds: None = None
    repetition_detection: None = None
    structural_tag: None = None
    vllm_xargs: None = None
    include_reasoning: Literal[True] = True
    return_prompt_text: Literal[False] = False
    return_routed_experts: Literal[False] = False
    return_tokens_as_token_ids: Literal[False] = False
    watermarking: Literal[False] = False
    use_beam_search: Literal[False] = False
    truncation_side: Literal["left"] = "left"
    # This has no bearing on the result: decoding adds no spaces of its own.
    spaces_between_special_tokens: bool | None = None

    def request_fields(self) -> JsonObject:
        """As GenerateRequest takes them."""
        fields = {name: value for name in _PASSED_ON if (value := getattr(self, name)) is not None}
        biases = self.logit_bias or {}
        fields["logit_bias"] = {int(token): bias for token, bias in biases.items()}
        stop = self.stop or []
        fields["stop"] = [stop] if isinstance(stop, str) else stop
        fields["user"] = _one_name([name for name in self.end_users() if name])
        for name in fields.keys() & sampling.INTEGERS:  # Their protobuf fields are int32.
            fields[name] = max(-sampling.INT32_MAX - 1, min(fields[name], sampling.INT32_MAX))
        for name, off in (("top_k", -1), ("min_p", sampling.MIN_P_OFF)):  # There, 0 is unset.
            if fields.get(name) == 0:
                fields[name] = off
        if fields.get("top_p") == 0:  # A common way to ask for the likeliest token.
            fields |= {"top_p": 1, "top_k": 1}
        return fields

    def end_users(self) -> list[str | None]:
        return [self.user, self.safety_identifier]


class BlockApiBody(ExtrasBody):
    """For Responses and Messages."""

    reasoning_effort: str = Field(default="", description="The API's own fields go first.")
    chat_template_kwargs: JsonObject | None = None
    # These fields of a chat would change the result, and are not supported.
    n: Literal[1] = 1
    add_generation_prompt: None = None
    chat_template: None = None
    continue_final_message: Literal[False] = False
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    prompt_logprobs: None = None
    return_token_ids: Literal[False] = False
    documents: None = None
    echo: Literal[False] = False
    response_format: None = None
    structured_outputs: None = None
    guided_json: None = None
    guided_regex: None = None
    guided_choice: None = None
    guided_grammar: None = None


def _one_name(names: list[str]) -> str:
    """Different for any two lists. A lone name stays as it is, unless it looks like a list."""
    is_plain = len(names) < 2 and not any(name.startswith("[") for name in names)
    return "".join(names) if is_plain else json.dumps(names)


_PASSED_ON = ExtrasBody.model_fields.keys() & GenerateRequest.DESCRIPTOR.fields_by_name.keys()
