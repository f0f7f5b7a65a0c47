import json
import math
from copy import deepcopy
from dataclasses import replace

import orjson
import pytest

from tokassets.base.errors import DataError
from tokassets.models import evaluation
from tokassets.models.evaluation import EvaluationManifest, markdown
from tokassets.models.items import (
    ChoiceQuestion,
    Items,
    QuestionScore,
    Scores,
    TextScore,
    summarize,
)
from tokassets.models.settings import Evaluation
from tokassets.store.files import Store
from tokassets_tests.models.tiny import SENTENCES, make_model, save_model, stored

ITEMS = Items(
    [
        ChoiceQuestion(f"Question: {s}\nAnswer:", ["river", "the old mill", "é"], 1)
        for s in SENTENCES[:7]
    ],
    [" ".join(SENTENCES[start : 2 * start + 1]) for start in range(5)],
)


def test_figures_by_hand():
    questions = [
        QuestionScore(0, nats=[2, 3], tokens=[1, 3], characters=[4, 4]),
        QuestionScore(1, nats=[2, 3], tokens=[1, 1], characters=[1, 9]),
    ]
    texts = [TextScore(4 * math.log(2), 1, 4, True), TextScore(12 * math.log(2), 3, 4, True)]
    figures = summarize(Scores(questions, texts))
    assert markdown({"m": figures}).splitlines()[2] == (
        "| m | 0.500 ± 0.500 | 0.000 ± 0.000 | 1.000 ± 0.000 "
        "| 2.0000 ± 1.0000 | 2.7726 | 16.00 | 4 |"
    )
    assert summarize(Scores(questions[:1]))["accuracy_stderr"] is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_scores_equal_one_forward_pass_for_each_token(tmp_path, old_tokenizer, kind):
    import torch

    from tokassets.models.scorer import Scorer

    scorer = Scorer(save_model(tmp_path, kind, old_tokenizer), max_length=64)
    model = make_model(kind, old_tokenizer)

    def nats(ids, start):
        steps = [model(torch.tensor([ids[:i]])).logits[0, -1] for i in range(start, len(ids))]
        return -sum(
            row.log_softmax(0)[id_].item() for row, id_ in zip(steps, ids[start:], strict=True)
        )

    question, encode = ITEMS.questions[0], old_tokenizer.encode
    start = len(encode(question.prompt))
    expected = [nats(encode(f"{question.prompt} {choice}"), start) for choice in question.choices]
    assert scorer.question(question).nats == pytest.approx(expected, rel=1e-5)
    text = scorer.text("The élan")
    assert text.nats == pytest.approx(nats([0, *encode("The élan")], 1), rel=1e-5)
    assert (text.bytes, text.lossless) == (9, True)
    with pytest.raises(DataError, match="raise `max_length`"):
        scorer.question(ChoiceQuestion("Why?", ["z" * 65, "no"], 0))


@pytest.mark.slow
def test_what_a_tokenizer_puts_around_a_text_changes_no_score(tmp_path, new_tokenizer):
    from tokenizers.processors import TemplateProcessing

    from tokassets.models.scorer import Scorer

    def scorer(template):
        tokenizer = deepcopy(new_tokenizer)
        ids = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<s>", "</s>")]
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, None, ids)
        loaded = Scorer(save_model(tmp_path / str(len(template)), "llama", tokenizer), 64)
        assert len(loaded._tokenizer.encode("a")) == len(template.split())
        return loaded

    plain, bos, eos, both = map(scorer, ["$A", "<s> $A", "$A </s>", "<s> $A </s>"])
    text, question = ITEMS.texts[4], ITEMS.questions[0]
    assert bos.text(text) == eos.text(text) == both.text(text) == plain.text(text)
    assert plain.text(text).tokens == len(new_tokenizer.encode(text))
    assert bos.text(f"<s>{text}").nats == plain.text(text).nats

    opened = replace(question, prompt=f"<s>{question.prompt}")
    assert eos.question(question) == plain.question(question) != plain.question(opened)
    assert bos.question(question) == both.question(question) == plain.question(opened)
    assert both.question(opened) == plain.question(opened)
    lengths = [len(new_tokenizer.encode(f" {choice}")) for choice in question.choices]
    assert both.question(question).tokens == lengths


@pytest.mark.slow
def test_a_token_across_the_end_of_the_prompt_is_scored_with_the_choice(tmp_path, old_tokenizer):
    from tokassets.models.scorer import Scorer

    joining = deepcopy(old_tokenizer)
    joining.add_tokens([": yes"])
    scorer = Scorer(save_model(tmp_path / "joining", "gpt2", joining), 64)
    score = scorer.question(ChoiceQuestion("Answer:", ["yes", "no"], 0))
    assert score.tokens == [1, len(joining.encode(": no"))]

    joining.save_pretrained(save_model(tmp_path / "short", "gpt2", old_tokenizer))
    scorer = Scorer(tmp_path / "short", 64)
    assert scorer.text("yes").lossless
    with pytest.raises(DataError, match="': yes', which is id 280, and the model has only 280"):
        scorer.text("Answer: yes")


@pytest.mark.slow
def test_windows_score_each_token_once():
    from tokassets.models.scorer import rolling_windows

    assert list(rolling_windows([*range(8)], 3)) == [
        ([0, 1, 2, 3], 3),
        ([3, 4, 5, 6], 3),
        ([4, 5, 6, 7], 1),
    ]


@pytest.mark.slow
def test_shards_change_nothing_and_finished_ones_are_kept(tmp_path, old_tokenizer, monkeypatch):
    monkeypatch.setattr(evaluation, "run_in_child", lambda task, *_: task())
    said = []

    def evaluate(store, shards):
        local = save_model(tmp_path / "model", "gpt2", old_tokenizer)
        models = {"tiny": stored(store, "tiny", local)}
        settings = Evaluation(models=["tiny"], text="t", shards=shards, max_length=48)
        manifest = EvaluationManifest(fingerprint="table")
        evaluation.evaluate(store, manifest, settings, print, models=models, items=ITEMS, counts={})
        return store.read(f"{manifest.needs[0]}/scores.json"), store.read(
            f"{manifest.folder}/results.json"
        )

    def crash_after_two(message):
        said.append(message)
        if len(said) == 2:
            raise KeyboardInterrupt

    whole = evaluate(Store(str(tmp_path / "one")), 1)
    assert (
        json.loads(whole[1])["tiny"]["questions"] == len(orjson.loads(whole[0])["questions"]) == 7
    )
    assert evaluate(Store(str(tmp_path / "many")), 50) == whole

    monkeypatch.setattr(evaluation, "announce", crash_after_two)
    remote = Store(f"memory://{tmp_path.name}")
    with pytest.raises(KeyboardInterrupt):
        evaluate(remote, 3)
    assert evaluate(remote, 3) == evaluate(remote, 4) == whole
    assert said == [f"tiny: scored shard {place} of 3" for place in (1, 2, 3)]
    assert remote.sizes("checkpoints") == {}
