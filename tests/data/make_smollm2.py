"""Makes smollm2.json: transformers' greedy answers to a few chats.

Run it in an environment of its own: pip install torch transformers; python make_smollm2.py
"""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 32
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Answer in one sentence."), ("user", "Why is the sky blue?")],
    [("user", "My name is Ada."), ("assistant", "Hello, Ada!"), ("user", "What is my name?")],
]


def answer(model, tokenizer, chat):
    messages = [{"role": role, "content": content} for role, content in chat]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens, logprobs = [], []
    while len(tokens) < MAX_TOKENS and tokenizer.eos_token_id not in tokens:
        best = model(torch.tensor([prompt + tokens])).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        logprobs.append(round(float(best.values), 6))
    return {
        "messages": messages,
        "prompt_token_ids": prompt,
        "token_ids": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "logprobs": logprobs,
    }


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with torch.no_grad():
        cases = [answer(model, tokenizer, chat) for chat in CHATS]
    method = f"transformers {transformers.__version__}, float32, greedy"
    reference = {"model": MODEL, "method": method, "max_tokens": MAX_TOKENS, "cases": cases}
    Path(__file__).with_name("smollm2.json").write_text(json.dumps(reference) + "\n")
