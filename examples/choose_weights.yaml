# Chooses the weights of four domains with 20 tiny models, and then checks them: the found weights
# and the natural ones, with three seeds each. It needs the `models` extra, and no GPU.
#
#   CORPUS=/your/folder tokassets build -r examples/choose_weights.yaml
#
# CORPUS has english.jsonl, code.jsonl, chinese.jsonl and math.jsonl, each with a `text` field.
# docs/sweeps.md has the results.
store: ./store

# A token is a byte: on a CPU, a large vocabulary would take nearly all of a tiny model's time.
tokenizers: {bytes: ./bytes}

sources:
  english: {path: "${CORPUS}/english.jsonl"}
  code: {path: "${CORPUS}/code.jsonl"}
  chinese: {path: "${CORPUS}/chinese.jsonl"}
  math: {path: "${CORPUS}/math.jsonl"}

mixtures:
  general:
    buckets:
      english: {weight: 1, sources: [english], max_passes: 2}
      code: {weight: 1, sources: [code], max_passes: 2}
      chinese: {weight: 1, sources: [chinese], max_passes: 2}
      math: {weight: 1, sources: [math], max_passes: 2}
    size: 2M
    max_tokens: 8000
    dedup: true
    holdout: {each_bucket: 60k}
  found: {extends: general, weights: mix}
  natural: {extends: general, sources: [english, code, chinese, math]}

sweeps:
  mix:
    from: general
    candidates: 20
    size: 1M
    train:
      from: proxy_0
      seq_len: 128
      processes: 2
      args: &args {learning_rate: 5e-3, per_device_train_batch_size: 16, warmup_steps: 20}

packings:
  found_blocks: {from: found, seq_len: 128}
  natural_blocks: {from: natural, seq_len: 128}

models:
  proxy_0: &proxy
    config: {model_type: llama, hidden_size: 64, intermediate_size: 192, num_hidden_layers: 2, num_attention_heads: 2}
  proxy_1: {<<: *proxy, seed: 1}
  proxy_2: {<<: *proxy, seed: 2}
  found_0: {from: proxy_0, train: &found {data: found_blocks, args: {<<: *args, num_train_epochs: 1}}}
  found_1: {from: proxy_1, train: *found}
  found_2: {from: proxy_2, train: *found}
  natural_0: {from: proxy_0, train: &natural {data: natural_blocks, args: {<<: *args, num_train_epochs: 1}}}
  natural_1: {from: proxy_1, train: *natural}
  natural_2: {from: proxy_2, train: *natural}

evaluations:
  check:
    models: [found_0, found_1, found_2, natural_0, natural_1, natural_2]
    text: general/validation_*
    max_length: 128
