"""Sends a prompt that is too long by each framework and API, and prints what was raised."""

import json
from functools import partial

import litellm
from langchain_core.exceptions import ContextOverflowError
from with_langchain import models
from with_litellm import ROUTES, complete

MESSAGES = [{"role": "user", "content": "far " * 3000}]


def report(framework, api, streamed, call, overflow):
    try:
        call()
        raised = "nothing"
    except overflow:
        raised = "overflow"
    except Exception as error:
        raised = repr(error)
    print(json.dumps({"way": [framework, api, streamed], "raised": raised}))


for streamed in (False, True):
    for api, route in ROUTES.items():
        call = partial(complete, route, MESSAGES, streamed)
        report("litellm", api, streamed, call, litellm.ContextWindowExceededError)
    for api, model in models(streamed).items():
        report("langchain", api, streamed, partial(model.invoke, MESSAGES), ContextOverflowError)
