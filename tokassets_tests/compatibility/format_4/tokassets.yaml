name: tiny
tokenizers: {bytes: ./bytes}
sources:
  web: {path: web.jsonl}
  quiz: {path: quiz}
  old: {path: ids.jsonl, ids: input_ids, tokenizer: bytes}
mixtures:
  text:
    buckets:
      best: {passes: 2, sources: [web], keep: {score: {top: 0.25}}}
      world: {passes: 1, sources: [web], by: lang}
    drop: {url: {file: takedown.txt, match: domain}}
    decontaminate: [quiz]
    holdout: {each_bucket: 12}
  sharing: {sources: [web, old], holdout: text}
  taught: {sources: [quiz]}
  later:
    after: {build: packed/blocks, rows: 5}
    sources: [web]
packings:
  blocks: {from: text, seq_len: 8}
exports:
  train: {from: text, format: megatron}
