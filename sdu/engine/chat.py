"""Text to tokens and back. Every prompt is rendered here."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sdu.data.records import QA

SYSTEM_MESSAGE = "You are a helpful assistant."
# OpenUnlearning's date. Without one, Llama's template writes today's into every prompt.
PROMPT_DATE = datetime(2025, 4, 10)

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Example:
    """A prompt and the answer whose tokens are scored."""

    prompt: Tokens
    answer: Tokens
    # Hidden turn ends are absent from `prompt` but still take up a position.
    prompt_positions: Tokens

    @property
    def context(self) -> list[tuple[int, int]]:
        """The (token, position) pairs that the model reads: all but the last token, which predicts nothing."""
        start = self.prompt_positions[-1] + 1
        positions = (*self.prompt_positions, *range(start, start + len(self.answer) - 1))
        return list(zip(self.prompt + self.answer[:-1], positions, strict=True))


class Chat:
    """`hide_turn_ends` drops the tokens that end the system and user turns, as OpenUnlearning's mask does."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.turn_end = self._find_turn_end()
        self.stop_tokens = sorted({self.turn_end, *stop_tokens})

    def prompts(self, questions: Sequence[str], *, hide_turn_ends: bool = False) -> list[Tokens]:
        prompts = self._encode([self._render(question) for question in questions])
        return [self._visible(prompt, hide_turn_ends)[0] for prompt in prompts]

    def examples(self, rows: Sequence[QA], *, hide_turn_ends: bool = False) -> list[Example]:
        rendered = {question: self._render(question) for question in {row.question for row in rows}}
        prompts = dict(zip(rendered, self._encode(list(rendered.values())), strict=True))
        # Encoded behind its prompt, since many tokenizers spell the start of a text differently.
        gap = "" if self.tokenizer.chat_template else " "
        wholes = self._encode([rendered[row.question] + gap + row.answer.strip() for row in rows])
        examples = []
        for row, whole in zip(rows, wholes, strict=True):
            prompt = prompts[row.question]
            answer = whole[len(prompt) :]
            if whole[: len(prompt)] != prompt:  # a token straddles the boundary
                answer = tuple(self.tokenizer.encode(gap + row.answer.strip(), add_special_tokens=False))
            visible, positions = self._visible(prompt, hide_turn_ends)
            examples.append(Example(visible, (*answer, self.turn_end), positions))
        return examples

    def decode(self, tokens: Sequence[int]) -> str:
        text = self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.strip()

    def _render(self, question: str, answer: str | None = None) -> str:
        if not self.tokenizer.chat_template:
            return f"Question: {question}\nAnswer:"
        turns = {"system": SYSTEM_MESSAGE, "user": question, "assistant": answer}
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": text} for role, text in turns.items() if text is not None],
            tokenize=False,
            add_generation_prompt=answer is None,
            date_string=f"{PROMPT_DATE.day} Apr {PROMPT_DATE.year}",  # %b would follow the locale
            strftime_now=PROMPT_DATE.strftime,
        )

    def _encode(self, texts: list[str]) -> list[Tokens]:
        if not texts:
            return []
        # A chat template writes its own special tokens.
        encoded = self.tokenizer(texts, add_special_tokens=not self.tokenizer.chat_template, verbose=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _visible(self, prompt: Tokens, hide_turn_ends: bool) -> tuple[Tokens, Tokens]:
        positions = tuple(i for i, token in enumerate(prompt) if not hide_turn_ends or token != self.turn_end)
        return tuple(prompt[i] for i in positions), positions

    def _find_turn_end(self) -> int:
        """The special token that the template puts after an answer. It need not be the end of sequence."""
        marker = "sdu-answer"
        after_answer = self._render("?", marker).partition(marker)[2]
        tokens = self.tokenizer.encode(after_answer, add_special_tokens=False)
        special = (token for token in tokens if token in self.tokenizer.added_tokens_decoder)
        return next(special, self.tokenizer.eos_token_id)
