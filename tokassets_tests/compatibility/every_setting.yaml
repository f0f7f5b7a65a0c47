# Every class of settings that the first release had, at its defaults and away from them.
partitions: 3
tokenizers:
  plain: some/tokenizer
  set: {path: t, revision: v1, loader: file, special_tokens_in_text: text, chat_template: c.jinja,
        chat_template_args: {think: false}, engine: reference}
sources:
  web: {path: data}
  far: {hub: some/set, config: en, split: test, revision: v2, format: csv, encoding: cp1252,
        template: "{{ a }}", keep: {n: {min: 1}, lang: [en, null]}, drop: {m: {max: 2.5}},
        limit: {bytes: 1GB}, on_bad_row: skip, license: MIT, description: d, url: u, creator: c}
  talk: {hub: some/set, files: "*.json", chat: {user: "{{ q }}", assistant: "{{ a }}"}, train_on: last}
mixtures:
  plain: {tokenizer: plain, sources: [web]}
  set: {tokenizer: set, size: 1M, holdout: 10k, align: 8, begin_document: bos, end_document: 5,
        buckets: {b: {weight: 0.5, sources: [far], max_passes: 2}, a: {weight: 1, sources: [talk]}},
        dedup: true, min_tokens: 2, max_tokens: 99, exclude: [web, plain/train], shuffle: false, seed: 3}
packings:
  blocks: {from: plain, seq_len: 8}
  marked: {from: plain, seq_len: 8, method: stratified, begin_block: bos, separator: "<x>", seed: 1}
  bins: {from: set, seq_len: 8, overlong: truncate, max_documents: 2, pad_multiple: 4, epochs: 2,
         shuffle: false}
exports:
  a: {from: plain, format: jsonl}
  b: {from: set, format: megatron, dtype: int32, drop_mask: true, to: out}
  c: {from: bins, format: huggingface, push_to: some/set, private: false}
models:
  base: {path: some/model}
  swapped: {from: base, remap: {tokenizer: set}}
  ridge: {from: base, remap: {tokenizer: set, method: ridge, donor: swapped, shrink: 0.5,
                              special_tokens: {a: b}}}
  tuned: {from: base, train: {data: blocks}}
  long: {from: base, train: {data: bins, processes: 2, args: {learning_rate: 1e-4}}}
evaluations:
  short: {models: [base], text: set/validation}
  full: {models: [tuned, long], questions: web, text: t.txt, max_length: 9, shards: 2, processes: 2}
