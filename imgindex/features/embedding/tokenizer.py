"""Text to the token ids that a SigLIP text encoder was trained on."""

import string
from dataclasses import dataclass
from pathlib import Path

from imgindex.core.errors import UsageError

MAX_TEXT_LENGTH = 10_000  # characters; far past any model's token limit, and refused before tokenizing
_PUNCTUATION_REMOVAL = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class TokenizerConfig:
    """What the SentencePiece model does not record."""

    sequence_length: int  # tokens, with the end token and padding
    pad_token: str
    strips_punctuation: bool  # SigLIP does; SigLIP 2 does not


class Tokenizer:
    """The SentencePiece model at `path`, with the preprocessing and padding of `config`."""

    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        import sentencepiece

        self._processor = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        self._config = config
        self.vocabulary_size: int = self._processor.get_piece_size()

    def tokenize_text(self, text: str) -> list[int]:
        """Return `sequence_length` ids for `text`. Raise `UsageError` if it is empty or does not fit."""
        processor, config = self._processor, self._config
        if not isinstance(text, str):
            raise UsageError(f"text must be a string, got {type(text).__name__}")
        if len(text) > MAX_TEXT_LENGTH:
            raise UsageError(f"text must have at most {MAX_TEXT_LENGTH} characters, got {len(text)}")
        normalized = text.lower()
        if config.strips_punctuation:
            normalized = normalized.translate(_PUNCTUATION_REMOVAL)
        try:
            ids = processor.encode(" ".join(normalized.split()).encode())
        except UnicodeEncodeError:
            raise UsageError(f"text must be valid Unicode, got {text!r}") from None
        if not ids:
            raise UsageError(f"text must contain a word, got {text!r}")
        padding_length = config.sequence_length - len(ids) - 1
        if padding_length < 0:
            raise UsageError(
                f"text must have at most {config.sequence_length - 1} tokens, got {len(ids)}: use fewer words"
            )
        return [*ids, processor.eos_id(), *[processor.piece_to_id(config.pad_token)] * padding_length]
