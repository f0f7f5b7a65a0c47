"""A `Digits` step is left out only where cutting the texts gives the same ids."""

import json
import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from tokassets.tokenizers.engines.admission import _fastokens
from tokassets.tokenizers.engines.digits import cut_at_digits, without_digits_step

ATOMS = [" ", "  ", "\n", "\t", "\u00a0", "\u180e", "a", "The", "1", "23", "²", "½", "٣", "'s", "."]


def drawn_texts(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(ATOMS, k=rng.randrange(12))) for _ in range(count)]


def trained(is_with_step):
    tokenizer, by_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    with_step = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), by_bytes])
    tokenizer.pre_tokenizer = with_step if is_with_step else by_bytes
    options = {"initial_alphabet": by_bytes.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(drawn_texts(0, 2000), trainers.BpeTrainer(**options))
    tokenizer.pre_tokenizer = with_step
    return tokenizer


def test_the_ids_are_the_references():
    reference, texts = trained(True), drawn_texts(1, 3000)
    simpler = json.dumps(without_digits_step(json.loads(reference.to_str())))
    ids, lengths = cut_at_digits(_fastokens(simpler, False))(texts)
    expected = [row.ids for row in reference.encode_batch(texts)]
    assert lengths.tolist() == [*map(len, expected)]
    assert ids.tolist() == [id_ for row in expected for id_ in row]
    assert _fastokens(simpler, False)(texts)[0].tolist() != ids.tolist()


@pytest.mark.parametrize(
    ("is_with_step", "added"), [(False, []), (True, ["<a  1>"]), (True, ["x²"])]
)
def test_the_step_stays_where_a_token_could_span_a_cut(is_with_step, added):
    tokenizer = trained(is_with_step)
    tokenizer.add_tokens(added)
    assert without_digits_step(json.loads(tokenizer.to_str())) is None
