"""Decoding with the defaults against decoding with `--speculate off`, in turns."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headway.common.errors import HeadwayError
from headway.models.spec import ModelSpec
from tests.figures.report import AtLeast, Figure, Figures
from tests.figures.served import Served, served

TEXT = (Path(__file__).parents[1] / "data/ordinary-text.txt").read_text()
TOPICS = ["bus", "harbour", "winter", "library", "violin", "desert", "bakery", "lighthouse"]
ROUNDS, OUTPUT_TOKENS = 5, 96
PROSE_ROUNDS = 16  # Its target lies within the noise of a few rounds.


def speculation(model: str, spec: ModelSpec) -> Figures:
    with served(model) as plain, served(model, speculate=True) as drafting:
        for name, target, prompts in (
            ("Copying a text", 1.8, _copy),
            ("Editing a text", 1.8, _edit),
            ("Prose", 0.97, _prose),
            ("Prose for 16 clients", 0.97, _crowd),
        ):
            gains = []
            for index in range(PROSE_ROUNDS if prompts is _prose else ROUNDS):
                order = (plain, drafting)[:: (-1) ** index]
                runs = {mesh: _decode(mesh, prompts(index)) for mesh in order}
                if runs[plain][1] != runs[drafting][1]:
                    raise HeadwayError("speculation changed a result")
                gains.append(runs[plain][0] / runs[drafting][0])
            yield Figure(f"{name}, with speculation", gains, "x", 2, AtLeast(target))


def _passage(index: int) -> str:
    return " ".join(TEXT.split()[100 * index : 100 * (index + 1)])


def _copy(index: int) -> list[str]:
    return [f"Repeat this text word for word, and add nothing.\n\n{_passage(index)}"]


def _edit(index: int) -> list[str]:
    text = _passage(ROUNDS + index).replace(" the ", " teh ")
    return [f"Correct the spelling mistakes in this text, and change nothing else.\n\n{text}"]


def _prose(index: int) -> list[str]:
    return [f"Write a story about a {TOPICS[index // 2]}."]


def _crowd(index: int) -> list[str]:
    forms = (f"Write {index + 2} paragraphs", f"Tell a child of {index + 5} a story")
    return [f"{form} about a {topic}." for form in forms for topic in TOPICS]


def _decode(mesh: Served, prompts: list[str]) -> tuple[float, list[list[int]]]:
    """The time from the last of the first tokens to the end, and all the tokens."""

    def stream(prompt: str) -> tuple[float, list[int]]:
        chat = [{"role": "user", "content": prompt}]
        length = OUTPUT_TOKENS if len(prompts) == 1 else OUTPUT_TOKENS // 3
        responses = mesh.client.generate(chat, max_tokens=length, temperature=0)
        timed = [(time.perf_counter(), token) for one in responses for token in one.token_ids]
        return timed[0][0], [token for _, token in timed]

    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = list(pool.map(stream, prompts))
    return time.perf_counter() - max(first for first, _ in streams), [ids for _, ids in streams]
