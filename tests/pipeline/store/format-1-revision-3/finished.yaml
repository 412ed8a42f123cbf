name: finished
seed: 3
resources: {engine: torch, precision: fp32, device: cpu}
stages:
  tokenize: {data: corpus.jsonl, vocab_size: 280, held_out: 0.1}
  pretrain: {model: {layers: 1, width: 8, heads: 1, context: 96}, steps: 3, batch_size: 2, warmup_steps: 1}
  sft: {data: chats.jsonl, steps: 2, batch_size: 2}
  reward: {data: rankings.jsonl, steps: 2, batch_size: 2}
  sample: {from: sft, data: prompts.jsonl, replies: 3, max_new_tokens: 4}
  rank: {reward: rules.py:variety}
  dpo: {from: sft, data: rank, steps: 2, batch_size: 2}
  grpo: {from: sft, data: prompts.jsonl, reward: rules.py:variety, steps: 2, batch_size: 2, group_size: 2, max_new_tokens: 4}
  ppo: {from: sft, data: prompts.jsonl, reward: reward, steps: 2, batch_size: 2, max_new_tokens: 4}
  own: {kind: hinge.py:Hinge, from: sft, data: rankings.jsonl, steps: 2, batch_size: 2}
  trl: {kind: trl, trainer: DPOTrainer, from: sft, data: rankings.jsonl, args: {max_steps: 2, per_device_train_batch_size: 2}}
