name: full
seed: 3
resources: {engine: torch, precision: fp32, device: cpu}
evaluate: {text: valid.jsonl, rankings: rankings.jsonl, max_new_tokens: 4}
stages:
  tokenize: {data: corpus.jsonl, vocab_size: 280, held_out: 0.1}
  pretrain:
    model: {layers: 1, width: 8, heads: 1, context: 96}
    steps: 3
    batch_size: 2
    warmup_steps: 1
    evaluate: {last_word: valid.jsonl, choices: choices.jsonl, memorisation: true, overlap: true}
  sft:
    data: chats.jsonl
    steps: 2
    batch_size: 2
    evaluate: {answers: answers.jsonl}
    require: text.bits_per_byte < 2 * pretrain.text.bits_per_byte
  reward: {data: rankings.jsonl, steps: 2, batch_size: 2, best: rankings.accuracy}
  sample: {from: [sft, pretrain], data: prompts.jsonl, replies: 3, max_new_tokens: 4, instructions: Prefer more letters.}
  rank: {reward: rules.py:variety}
  dpo: {from: sft, data: rank, steps: 2, batch_size: 2, beta: 0.2}
  grpo:
    from: sft
    data: prompts.jsonl
    reward: rules.py:variety
    steps: 2
    batch_size: 2
    group_size: 2
    max_new_tokens: 4
    evaluate: {prompts: prompts.jsonl}
  own: {kind: hinge.py:Hinge, from: sft, data: rankings.jsonl, steps: 2, batch_size: 2, margin: 0.25}
  lora:
    kind: sft
    from: pretrain
    data:
      - {source: chats.jsonl, weight: 3}
      - {source: notes.csv, columns: {prompt: asked, completion: told}, weight: 1}
    lora: {rank: 2}
    steps: 2
    batch_size: 2
  judged: {kind: reward, from: sft, data: sample, steps: 2, batch_size: 2}
  ppo:
    from: sft
    data: prompts.jsonl
    reward: {judged: 1, rules.py:variety: 0.5}
    steps: 12
    batch_size: 2
    max_new_tokens: 4
