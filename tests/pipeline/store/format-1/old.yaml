name: old
resources: {engine: torch, precision: fp32, device: cpu}
stages:
  tokenize: {data: corpus.jsonl, vocab_size: 263, held_out: 0}
  pretrain: {model: {layers: 1, width: 4, heads: 1, context: 96}, steps: 1, batch_size: 2, decay: 1}
  sft: {data: sft.jsonl, steps: 1, batch_size: 2}
  reward: {data: rankings.jsonl, steps: 1, batch_size: 2}
  ppo: {data: prompts.jsonl, steps: 2, batch_size: 2, max_new_tokens: 2}
