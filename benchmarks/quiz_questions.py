"""`decontaminate` on a benchmark whose questions share stock phrases, such as MMLU.

    python benchmarks/quiz_questions.py CORPUS TEST VALIDATION WORK

TEST and VALIDATION are JSONL files with a row for each option: `eval_instance_index`, `question`
and `answer`. Test questions are planted in pages of CORPUS, and should go. A validation question
should go only if it is a test question too, or shares a passage with one.
"""

import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import corpora
from speed import GPT2, table

PLANTED = 1000
PASSAGES = (64, 128)  # letters in a row, which are about 13 and 26 words


def questions_in(file):
    options = defaultdict(list)
    for row in map(json.loads, corpora.lines_of(file)):
        options[row["eval_instance_index"], row["question"]].append(row["answer"])
    return [{"question": question, "choices": own} for (_, question), own in options.items()]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def letters(text):
    return re.sub(r"[\W_]", "", text.casefold())


def passages(item, size):
    text = letters(whole(item))
    return {hash(text[n : n + size]) for n in range(len(text) - size + 1)}


def whole(item):
    return " ".join([item["question"], *item["choices"]])


def main(corpus, test_file, validation_file, work):
    work.mkdir(parents=True, exist_ok=True)
    test, validation, rng = questions_in(test_file), questions_in(validation_file), random.Random(0)
    pages = [json.loads(line)["text"] for line in corpora.lines_of(corpora.files_of(corpus)[-2])]
    planted = [
        {"text": f"{page[:1000]}\n{item['question']}\n{page[1000:2000]}"}
        for item, page in zip(rng.sample(test, PLANTED), rng.sample(pages, PLANTED), strict=True)
    ]
    write_rows(work / "planted.jsonl", planted)
    write_rows(work / "validation.jsonl", ({"text": whole(item)} for item in validation))
    write_rows(work / "questions.jsonl", test)
    forms = {
        "A row for each question": ("questions.jsonl", "{{ question }} {{ choices | join(' ') }}"),
        "A row for each option": (str(test_file), "{{ question }} {{ answer }}"),
    }
    same = {letters(item["question"]) for item in test}
    shared = {size: set().union(*(passages(item, size) for item in test)) for size in PASSAGES}

    def is_related(item, size):
        return letters(item["question"]) in same or bool(shared[size] & passages(item, size))

    header = ["Planted questions found", f"Dropped of {len(validation):,} others"]
    header += [f"With no passage of {size} letters" for size in PASSAGES]
    table(f"Against {len(test):,} questions", "The benchmark has", *header)
    for name, (path, template) in forms.items():
        sources = {source: {"path": f"{source}.jsonl"} for source in ("planted", "validation")}
        mixture = {"sources": [*sources], "decontaminate": ["test"]}
        sources["test"] = {"path": path, "template": template}
        recipe = {"tokenizers": {"main": GPT2}, "sources": sources, "mixtures": {"all": mixture}}
        (work / "tokassets.yaml").write_text(json.dumps(recipe))
        command = [sys.executable, "-m", "tokassets"]
        subprocess.run([*command, "build"], cwd=work, check=True, capture_output=True)
        hits = json.loads(
            subprocess.check_output([*command, "overlaps", "mixture/all", "--json"], cwd=work)
        )
        found = sum(hit["source"] == "planted" for hit in hits)
        dropped = [validation[hit["row"]] for hit in hits if hit["source"] == "validation"]
        unrelated = [sum(not is_related(item, size) for item in dropped) for size in PASSAGES]
        cells = [f"{found / PLANTED:.1%}", len(dropped)]
        cells += [f"{count} ({count / len(dropped):.1%})" for count in unrelated]
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
