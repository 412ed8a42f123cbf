# All five stages in a few minutes, on a small made-up world whose facts can be checked by rule.
#
# The corpus states what each animal eats, where it lives, and so on. The SFT replies are careless: most shrug or
# guess. The rankings put the right answer first. Watch `answers.right`, on facts that only pretraining saw, rise from
# SFT to PPO.
name: demo
seed: 0
resources: {zero: 2} # One worker for each GPU, or two on CPUs.

evaluate:
  text: valid-text.jsonl
  rankings: valid-rankings.jsonl
  answers: valid-answers.jsonl
  temperature: 1.0
  max_new_tokens: 16

stages:
  tokenize:
    data: corpus.jsonl
    vocab_size: 640
  pretrain:
    model: {layers: 2, width: 128, heads: 4, context: 64}
    steps: 240
    batch_size: 32
  sft:
    data: sft.jsonl
    epochs: 2
    batch_size: 32
  reward:
    data: rankings.jsonl
    epochs: 1
    batch_size: 16
  ppo:
    data: prompts.jsonl
    steps: 60
    batch_size: 64
    max_new_tokens: 16
    kl_target: 1.5
