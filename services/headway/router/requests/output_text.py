"""From a completion's tokens to its text, its thought and its tool calls."""

from headway.router.requests.validation import Prepared
from headway.router.text.detokenizer import Detokenizer, StopStrings
from headway.router.text.thoughts import make_parser
from headway.router.text.tool_parser import Parsed, ToolCallParser
from headway.router.text.vocabulary import Vocabulary
from headway.router.text.wrappers import Unwrapper
from headway.v1.common_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason
from headway.v1.inference_pb2 import GenerateResponse


class OutputText:
    def __init__(self, prepared: Prepared, vocabulary: Vocabulary) -> None:
        request, submission, tools, thinking = prepared
        self._min_tokens = request.min_tokens
        self._keeps_stop = request.include_stop_str_in_output
        skips = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        # A constraint fixes every byte of the output, a leading space too.
        is_new_text = request.messages and not (
            request.continue_final_message or submission.grammar
        )
        context = () if is_new_text else submission.prompt_token_ids
        self._text = Detokenizer(vocabulary.tokenizer, context, skip_special=skips)
        self._thoughts = make_parser(thinking) if thinking else None
        self._calls = ToolCallParser(tools) if tools else None
        self._tools = tools
        self._drafts: ToolCallParser | None = None
        wrapper = vocabulary.dialect.wrapper_for(request)
        self._unwrapper = Unwrapper(wrapper) if wrapper else None
        self._end_ids = vocabulary.end_ids
        markers = [
            *(thinking.format.markers if thinking else ()),
            *(tools.format.markup if tools and tools.format else ()),
            *(wrapper or ()),
        ]
        self._stops = StopStrings(request.stop, vocabulary.specials if skips else None)
        # What stands in the text for the special tokens that decoding drops.
        self._stand_ins = self._stops.marks | vocabulary.special_among(markers) if skips else {}
        self._tokens = 0
        self.reasoning_tokens = 0

    def push(self, token: int, finish: FinishReason.ValueType, response: GenerateResponse) -> None:
        """Adds what the token completes to the response, and sets its finish reason."""
        self._tokens += 1
        is_silent = finish == FINISH_REASON_STOP and not self._keeps_stop
        text = "" if is_silent else self._text.push(token)
        if not (is_silent and token in self._end_ids and token not in self._stops.marks):
            text += self._stand_ins.get(token, "")
        if finish:
            text += self._text.flush()
        text = self._stops.push(text, may_stop=self._tokens > self._min_tokens)
        if self._stops.stopped:
            finish = FINISH_REASON_STOP
            response.stop_string = self._stops.stopped
            text += self._stops.stopped if self._keeps_stop else ""
        elif finish:
            text += self._stops.flush()
        last = bool(finish)
        cut = last and (finish != FINISH_REASON_STOP or bool(self._stops.stopped))
        if self._thoughts is not None:
            was_answering = self._thoughts.is_answering
            thought, text = self._thoughts.push(text, last=last)
            if self._thoughts.has_thought and not was_answering:
                self.reasoning_tokens = self._tokens
            if thought and self._tools and self._drafts is None:
                self._drafts = ToolCallParser(self._tools, in_thought=True)
            if (drafts := self._drafts) is not None:
                closed = self._thoughts.is_answering
                parsed = drafts.push(thought, last=last or closed, cut=cut or closed)
                thought = _add_calls(parsed, response)
                finish = FINISH_REASON_TOOL_CALLS if drafts.count else finish
                self._drafts = None if closed else drafts
            response.reasoning += thought
        if self._calls is not None:
            text = _add_calls(self._calls.push(text, last=last, cut=cut), response)
            if self._calls.done or (self._calls.count and finish == FINISH_REASON_STOP):
                finish = FINISH_REASON_TOOL_CALLS
        if self._unwrapper is not None:
            text = self._unwrapper.push(text, last=bool(finish))
        response.text += text
        response.finish_reason = finish


def _add_calls(parsed: Parsed, response: GenerateResponse) -> str:
    """Returns the text that is left."""
    response.tool_call_deltas.extend(parsed.deltas)
    response.tool_calls.extend(parsed.calls)
    return parsed.text
