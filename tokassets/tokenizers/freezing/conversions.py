"""Reads a SentencePiece model or Mistral's `tekken.json` as a `tokenizers` pipeline.

transformers reads both, but by guesses that change with its version: it may drop SentencePiece's
leading word marker, or Tekken's pattern.
"""

import re
from base64 import b64decode
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import orjson
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokassets.base.errors import RecipeError

_SPACE = "▁"
_PIECE = ModelProto.SentencePiece
_NEVER = -1e9  # a Unigram score
_TEKKEN_NAMED = {"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
# The first ids of a file that lists no `special_tokens`.
_TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def is_sentencepiece(file: Path) -> bool:
    """Say whether it is such a model. Llama 3's `tokenizer.model`, for one, is not."""
    try:
        return bool(ModelProto.FromString(file.read_bytes()).pieces)
    except DecodeError:
        return False


def from_sentencepiece(file: Path) -> tuple[Any, dict[str, str]]:
    """Return the pipeline that the model's own settings describe, and its tokens such as
    `eos_token`.
    """
    proto = ModelProto.FromString(file.read_bytes())
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    is_bpe = trainer.model_type == TrainerSpec.BPE
    is_unigram = trainer.model_type == TrainerSpec.UNIGRAM
    if not (is_bpe or is_unigram) or trainer.treat_whitespace_as_suffix:
        raise RecipeError(
            f"{file} is a SentencePiece model of words, of characters or with the word marker "
            "last, which cannot be converted. Give a tokenizer that has a tokenizer.json."
        )
    backend = _bpe(proto) if is_bpe else _unigram(proto)

    table = spec.precompiled_charsmap
    steps: list[Any] = [normalizers.Precompiled(table)] if table else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(rf"\A +|(?<![ {_SPACE}])[ {_SPACE}]+\z"), ""))
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    undo = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
        undo.append(decoders.Strip(" ", 1, 0))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(undo)

    controls = _pieces(proto, _PIECE.CONTROL, _PIECE.UNKNOWN)
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in controls])
    named = {name: getattr(trainer, f"{name}_piece") for name in ("bos", "eos", "unk", "pad")}
    return backend, _among(named, controls)


def _among(named: dict[str, str], controls: list[str]) -> dict[str, str]:
    return {f"{name}_token": token for name, token in named.items() if token in controls}


def _pieces(proto: Any, *types: int) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type in types]


def _unknown_id(proto: Any) -> int:
    return [piece.type for piece in proto.pieces].index(_PIECE.UNKNOWN)


def _bpe(proto: Any) -> Any:
    from transformers.tokenization_utils_base import generate_merges

    ids = {piece.piece: id_ for id_, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _PIECE.NORMAL}
    symbols = _pieces(proto, _PIECE.USER_DEFINED)
    model = models.BPE(
        ids,
        generate_merges({piece: ids[piece] for piece in scores}, scores),
        unk_token=proto.pieces[_unknown_id(proto)].piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=bool(symbols),
    )
    backend = Tokenizer(model)
    if symbols:
        # Each is cut out and looked up whole; as an added token it would start a new text. Text
        # between two that spells a byte or a control token must not be looked up so.
        reserved = _either(ids.keys() - scores.keys() - set(symbols))
        patterns = [_either(symbols), rf"\A(?=(?:{reserved})\z)."]
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        backend.pre_tokenizer = pre_tokenizers.Sequence(cuts)
    return backend


def _either(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, reverse=True)))  # prefixes last


def _unigram(proto: Any) -> Any:
    def score(piece: Any) -> float:
        if piece.type == _PIECE.USER_DEFINED:
            return float(len(piece.piece))  # above any other split, as those are negative
        return float(piece.score) if piece.type == _PIECE.NORMAL else _NEVER

    scores = [(piece.piece, score(piece)) for piece in proto.pieces]
    has_bytes = proto.trainer_spec.byte_fallback
    backend = Tokenizer(models.Unigram(scores, _unknown_id(proto), has_bytes))
    if has_bytes:  # text that spells a byte's piece must not become that byte
        inside = Regex("<(?=0x[0-9A-F]{2}>)")
        backend.pre_tokenizer = pre_tokenizers.Split(inside, "merged_with_previous")
    return backend


def from_tekken(file: Path) -> tuple[Any, dict[str, str]]:
    """Return the pipeline of Mistral's own library, and its tokens such as `eos_token`."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.tokenization_utils_base import generate_merges

    letters = bytes_to_unicode()
    try:
        content = orjson.loads(file.read_bytes())
        config = content["config"]
        listed = {one["rank"]: one["token_str"] for one in content.get("special_tokens") or []}
        listed = listed or dict(enumerate(_TEKKEN_CONTROLS))
        count = config["default_num_special_tokens"]
        controls = [listed.get(id_, f"<SPECIAL_{id_}>") for id_ in range(count)]
        ids = {
            "".join(letters[byte] for byte in b64decode(one["token_bytes"])): count + one["rank"]
            for one in content["vocab"][: config["default_vocab_size"] - count]
        }
        words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    except Exception as error:  # `Regex` raises no narrower one
        raise RecipeError(
            f"{file} is not a Tekken vocabulary ({error!r}). Restore it, or give a tokenizer that "
            "has a tokenizer.json."
        ) from error
    merges = generate_merges(ids)
    ids |= {token: id_ for id_, token in enumerate(controls)}
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in controls])
    return backend, _among(_TEKKEN_NAMED, controls)
