name: stopped
seed: 3
resources: {engine: torch, precision: fp32, device: cpu}
stages:
  pretrain: {corpus: finished/tokenize, model: {layers: 1, width: 8, heads: 1, context: 96}, steps: 5, batch_size: 2}
  sft: {from: finished/pretrain, data: chats.jsonl, steps: 5, batch_size: 2, lr: 1e-2}
  lora: {kind: sft, from: finished/pretrain, data: chats.jsonl, lora: {rank: 2}, steps: 5, batch_size: 2, lr: 1e-2}
  reward: {from: finished/sft, data: rankings.jsonl, steps: 5, batch_size: 2, lr: 1e-2}
  dpo: {from: finished/sft, data: rankings.jsonl, steps: 5, batch_size: 2, lr: 1e-2}
  grpo:
    from: finished/sft
    data: prompts.jsonl
    reward: rules.py:variety
    steps: 5
    batch_size: 4
    group_size: 2
    max_new_tokens: 4
    lr: 1e-2
  ppo: {from: finished/sft, data: prompts.jsonl, reward: finished/reward, steps: 5, batch_size: 4, max_new_tokens: 4, lr: 1e-2}
  own: {kind: hinge.py:Hinge, from: finished/sft, data: rankings.jsonl, margin: 20, steps: 5, batch_size: 2, lr: 1e-2}
