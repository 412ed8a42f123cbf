# GRPO on a checkable reward, on a CPU: a small published model learns to answer sums.
#
#   baton run arithmetic
#   baton rollouts arithmetic/grpo --step 1
#
# The problems are generated, and no held-out one is trained on, in any wording or order.
name: arithmetic

evaluate:
  answers: valid-problems.jsonl
  max_new_tokens: 128 # Enough for the starting model's longer replies.

stages:
  grpo:
    from: HuggingFaceTB/SmolLM2-135M-Instruct
    data: problems.jsonl
    reward: builtin:number
    steps: 30
    batch_size: 8
    group_size: 8
    max_new_tokens: 20
    kl_coef: 0
