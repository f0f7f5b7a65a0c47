name: tiny
tokenizers: {bytes: ./bytes}
sources:
  web: {path: web.jsonl}
  quiz: {path: quiz}
  notes: {path: notes.jsonl, fields: {edu: {path: scores.csv, key: id}}}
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
  rated:
    sources: [notes]
    drop: {measured.tokens: {below: 5}}
    dedup: {near: 0.8, prefer: edu.score}
  swept:
    buckets:
      web: {weight: 1, sources: [web]}
      notes: {weight: 1, sources: [notes]}
    accept: missed_target
sweeps:
  mix: {from: swept, candidates: 2, size: 150, accept: [missed_target]}
packings:
  bins: {from: text, seq_len: 64, method: whole}
  blocks: {from: text, seq_len: 8}
exports:
  train: {from: text, format: megatron}
  runs: {from: mix, format: megatron}
