import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from tokassets.base.errors import RecipeError
from tokassets.models.remap import RowOrigin, Vocabulary, count_rules, find_origins, rebuild


def vocabulary(style, tokens, merges=(), **roles):
    ids = {token: id_ for id_, token in enumerate(tokens)}
    if style == "bytes":
        tokenizer = Tokenizer(models.BPE(ids, list(merges)))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif style == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
        tokenizer.decoder = decoders.WordPiece()
    else:
        tokenizer = Tokenizer(models.BPE(ids, list(merges), byte_fallback=True, unk_token="<unk>"))
        if style == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        else:
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.add_special_tokens(list(roles.values()))
    return Vocabulary(tokenizer.to_str(), {role: ids[token] for role, token in roles.items()})


def spelled(old, new, mapping=None):
    return {
        new.spellings[id_]: (origin.rule, [old.spellings[i] for i in origin.ids])
        for id_, origin in enumerate(find_origins(old, new, mapping or {}))
    }


def test_each_row_takes_the_first_rule_that_applies():
    old = vocabulary("bytes", ["<e>", "a", "b", "Ġ", "Ġa", "ä", "½"], [("Ġ", "a")], eos="<e>")
    new = vocabulary("bytes", ["</s>", "<x>", "b", "ab", "Ġab", "ä½", "z"], eos="</s>")
    assert spelled(old, new, {"<x>": "a"}) == {
        "b": ("same_token", ["b"]),
        "</s>": ("special_role", ["<e>"]),
        "<x>": ("special_role", ["a"]),
        "ab": ("decoded_bytes", ["a", "b"]),
        "Ġab": ("decoded_bytes", ["Ġa", "b"]),
        "ä½": ("raw_pieces", ["ä", "½"]),  # two thirds of 你
        "z": ("global_mean", []),
    }
    assert list(count_rules(find_origins(old, new, {"<x>": "a"})).values()) == [1, 2, 2, 1, 1]


@pytest.mark.parametrize("style", ["metaspace", "prepend"])
def test_tokens_compare_as_bytes(style):
    tokens = ["<unk>", "<0x61>", "<0xE9>", "<0xBD>", "a", "é", "▁", "▁a"]
    old = vocabulary(style, tokens, [("▁", "a")])
    assert spelled(old, vocabulary("bytes", ["Ġa", "a", "é", "Ã©", "aa", "é½", "aq"])) == {
        "Ġa": ("same_token", ["▁a"]),
        "a": ("same_token", ["a"]),
        "é": ("same_token", ["<0xE9>"]),
        "Ã©": ("same_token", ["é"]),
        "aa": ("decoded_bytes", ["a", "a"]),  # with no space put before it
        "é½": ("raw_pieces", ["<0xE9>", "<0xBD>"]),
        "aq": ("raw_pieces", ["a"]),  # never the unknown token
    }
    assert [origin.ids for origin in find_origins(old, old, {})] == [[i] for i in range(8)]


def test_a_wordpiece_word_starts_with_a_space():
    old = vocabulary("bytes", ["a", "Ġ", "Ġa"], [("Ġ", "a")])
    origins = spelled(old, vocabulary("wordpiece", ["[UNK]", "a", "##a"]))
    assert (origins["a"][1], origins["##a"][1]) == (["Ġa"], ["a"])


def test_a_token_with_two_roles_takes_the_end():
    old = vocabulary("bytes", ["<e>", "<p>"], eos="<e>", pad="<p>")
    new = vocabulary("bytes", ["</s>"], pad="</s>", eos="</s>")
    assert spelled(old, new) == {"</s>": ("special_role", ["<e>"])}


def test_a_mapping_of_an_absent_token_is_refused():
    tokens = vocabulary("bytes", ["a"])
    with pytest.raises(RecipeError, match="'<q>', which the old tokenizer does not have"):
        find_origins(tokens, tokens, {"a": "<q>"})


def test_missing_bytes_and_digit_groups():
    tokens = vocabulary("bytes", ["1", "2", "12", "3"], [("1", "2")])
    assert tokens.digit_groups("123") == ["12", "3"]
    assert ord("4") in tokens.missing_bytes()
    assert not {ord("1"), 0xC0, 0xFF} & {*tokens.missing_bytes()}


def test_padding_stays_out_of_the_mean_and_only_new_rows_shrink():
    rows = np.array([[0], [4], [8], [1000]], np.float32)
    origins = [
        RowOrigin("same_token", [2]),
        RowOrigin("decoded_bytes", [1, 2]),
        RowOrigin("global_mean", []),
    ]
    assert rebuild(rows, origins, [0, 1, 2])[0].tolist() == [[8], [6], [4]]
    assert rebuild(rows, origins, [0, 1, 2], shrink=0.5)[0].tolist() == [[8], [5], [4]]


def test_ridge_recovers_an_affine_map():
    random = np.random.default_rng(0)
    donor = random.normal(3, 1, (200, 6)).astype(np.float32)
    truth = (donor @ random.normal(size=(6, 4)) + 7).astype(np.float32)
    origins = [RowOrigin("same_token", [i]) for i in range(150)] + [
        RowOrigin("global_mean", [])
    ] * 50
    rebuilt, fit = rebuild(truth[:150], origins, [*range(150)], donor=donor)
    assert np.array_equal(rebuilt[:150], truth[:150])
    np.testing.assert_allclose(rebuilt[150:], truth[150:], atol=1e-3)
    assert fit.shared_rows == 150 and fit.explained_variance > 0.999


def test_ridge_does_not_fit_noise():
    donor, rows = np.random.default_rng(0).normal(size=(2, 100, 40)).astype(np.float32)
    origins = [RowOrigin("same_token", [i]) for i in range(50)] + [
        RowOrigin("global_mean", [])
    ] * 50
    rebuilt, fit = rebuild(rows[:50], origins, [*range(50)], donor=donor)
    assert rebuilt[50:].std() < 0.4 and fit.explained_variance < 0.1
