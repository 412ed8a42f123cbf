name: published
seed: 3
resources: {engine: torch, precision: fp32, device: cpu}
stages:
  plain: {kind: sft, from: models/plain, data: chats.jsonl, steps: 1, batch_size: 2}
  router-bias: {kind: sft, from: models/router-bias, data: chats.jsonl, steps: 1, batch_size: 2}
  fp8: {kind: sft, from: models/fp8, data: chats.jsonl, lora: {rank: 2}, steps: 1, batch_size: 2}
  adapter: {kind: sft, from: models/adapter, data: chats.jsonl, lora: {rank: 2}, steps: 1, batch_size: 2}
  image-text: {kind: sft, from: models/image-text, data: chats.jsonl, steps: 1, batch_size: 2}
  longer-context: {kind: pretrain, from: models/plain, data: corpus.jsonl, model: {context: 128}, steps: 1, batch_size: 2}
  router-bias-stopped: {kind: sft, from: models/router-bias, data: chats.jsonl, steps: 5, batch_size: 2}
