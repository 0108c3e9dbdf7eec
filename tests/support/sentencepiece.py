"""The tiny checkpoint with a tokenizer like Mixtral's, which begins a text with a space."""

from tests.support import tiny

SPACED_O = 261


def changes(*, start_token=False):
    """For `cases.write`. The start token is the one that ends a turn."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocab |= {text: tiny.END + at for at, text in enumerate([*tiny.SPECIAL, "▁", "o", "▁o"])}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    tokenizer = {
        "pre_tokenizer": spaces,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": [["▁", "o"]]},
    }
    if start_token:
        start = tiny.SPECIAL[0]
        single = [{"SpecialToken": {"id": start, "type_id": 0}}]
        single += [{"Sequence": {"id": "A", "type_id": 0}}]
        tokenizer["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {start: {"id": start, "ids": [tiny.END], "tokens": [start]}},
        }
    return {"vocab_size": len(vocab), "tokenizer.json": tokenizer}
