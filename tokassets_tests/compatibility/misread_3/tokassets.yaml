name: misread
tokenizers: {bytes: ./bytes}
sources:
  web: {path: web.jsonl}
  filtered: {path: filtered.jsonl, drop: {url: {file: hosts.txt, match: domain}}}
  partial: {path: partial.jsonl}
  chats: {path: chats.jsonl, chat: messages}
  ids: {path: ids.jsonl, ids: input_ids, tokenizer: bytes}
mixtures:
  all:
    sources: [web, filtered, partial, chats, ids]
    drop: {url: {file: hosts.txt, match: domain}}
exports:
  out: {from: all, format: jsonl}
