partitions: 2
tokenizers: {bytes: ./bytes}
sources:
  web: {path: "web/*.jsonl"}
  notes: {path: notes.jsonl}
  talk: {path: talk.jsonl, chat: messages}
mixtures:
  text:
    buckets:
      web: {weight: 3, sources: [web]}
      notes: {weight: 2, sources: [notes], max_passes: 4}
    size: 140
    holdout: 25
    dedup: true
    seed: 7
  chats: {sources: [talk]}
packings:
  blocks: {from: text, seq_len: 8, begin_block: bos}
  packed_chats: {from: chats, seq_len: 96, pad_multiple: 4, epochs: 2}
exports:
  train: {from: text, format: megatron}
  blocks: {from: blocks, format: jsonl}
  chats: {from: packed_chats, format: huggingface}
