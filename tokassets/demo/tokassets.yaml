# The demo. Its corpus is the standard library of the Python that runs it: real code and English.
# Paths are relative to this file. `tokassets plan` estimates a build, and `tokassets build` runs it.
store: ./store
partitions: 4

tokenizers:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct

sources:
  core:
    path: "${PYTHON_STDLIB}/[a-z]*.py"
    format: files # a document a file
    license: PSF-2.0
  packages:
    path:
      - "${PYTHON_STDLIB}/asyncio/*.py"
      - "${PYTHON_STDLIB}/email/*.py"
      - "${PYTHON_STDLIB}/multiprocessing/*.py"
    format: files
    license: PSF-2.0
  manual: # the language reference, as `help()` prints it
    path: "${PYTHON_STDLIB}/pydoc_data/topics.py"
    format: lines
    license: PSF-2.0
  chats: # a few conversations about tokassets, written by a model
    path: "${TOKASSETS_DEMO}/chats.jsonl"
    chat: messages
    fields: # columns from another file, with a row for each chat; these ratings are a model's
      review: {path: "${TOKASSETS_DEMO}/ratings.csv"}
  quiz: # stands for a benchmark; one of its questions is in the chats
    path: "${TOKASSETS_DEMO}/quiz.jsonl"
    text: question

mixtures:
  pretrain:
    buckets:
      code: {weight: 70, sources: [core, packages]}
      common: {weight: 5, sources: [manual], keep: {measured.copies: {min: 2}}, max_passes: 8}
      english: {weight: 25, sources: [manual], max_passes: 4}
    size: 1_228_800
    holdout: 20_480
    align: 1024
    drop: {measured.repetition: {above: 0.5}}
    dedup: near
    seed: 42
  anneal: # a second stage, which starts with what the first did not read
    after: pretrain
    accept: [replanning] # until a job trains on it, follow the newest build
    buckets:
      long: {weight: 1, sources: [core, packages], min_tokens: 4096, max_passes: 2}
    size: 204_800
  tuning:
    buckets:
      chats: {passes: 1, sources: [chats], by: topic} # a bucket for each value of that field
    keep: {review.score: {min: 2}}
    decontaminate: [quiz]

packings:
  blocks: {from: pretrain, seq_len: 1024, method: stratified}
  conversations: {from: tuning, seq_len: 512, epochs: 2}

exports:
  train: {from: pretrain, format: megatron}
  anneal: {from: anneal, format: megatron}
  sae: {from: blocks, format: huggingface}
  sft: {from: conversations, format: jsonl}
